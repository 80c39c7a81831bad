package attention

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// threadTiling is the shape of kernels/attention/tiled.cuh for a call.
type threadTiling struct {
	threads                      int64
	threadsPerRow, rowsPerThread int64
	vector                       int64 // elements in 16 bytes
	onTensorCores                bool
}

func (t threadTiling) queries() int64 { return t.threads / t.threadsPerRow * t.rowsPerThread }

// tileN returns the keys of a tile, and the columns of a panel of the result.
func (t threadTiling) tileN() int64 {
	return 2 * t.vector * t.threadsPerRow << ops.Bit(t.onTensorCores)
}

func (t threadTiling) sharedBytes() int64 {
	if t.onTensorCores {
		return 8 * (2*(t.queries()+t.tileN())*(32+8) + t.queries()*(t.tileN()+8))
	}
	const pitch = 9 * ops.Alignment // of a slice of q or k
	return 2*(t.queries()+t.tileN())*pitch + t.queries()*(t.tileN()+t.threadsPerRow)*ops.Alignment/t.vector
}

// float32Chain is how many keys an accumulator takes, in slices that are summed apart. That leaves a chain of 64. Tensor
// cores have no slices, and take a quarter as many.
const float32Chain = 2048

// vectorized reports whether the operands can be copied in vectors that fill 16 bytes of shared memory.
func (j job) vectorized() bool {
	vector := ops.Alignment / j.out.Type.Compute().Size()
	whole := func(v ops.View) bool {
		return v.Count() > 0 && ops.InVectors(v, vector) && v.Shape[dimAxis]%vector == 0
	}
	return whole(j.q) && whole(j.k) && whole(j.v)
}

// mostPanels is how many a thread of one or two rows has the registers for.
const mostPanels = 4

// tiledChunks returns over how many blocks the columns of the result are cut. Each computes the scores again.
func (j job) tiledChunks(t threadTiling) int64 {
	if t.rowsPerThread > 2 {
		return ops.CeilDiv(j.valueDim(), t.tileN())
	}
	return ops.CeilDiv(j.valueDim(), mostPanels*t.tileN())
}

func (j job) panels(t threadTiling) int64 {
	return ops.CeilDiv(j.valueDim(), j.tiledChunks(t)*t.tileN())
}

// mostRows returns how many a thread should take.
func (j job) mostRows(t threadTiling) int64 { return 4 >> ops.Bit(j.valueDim() > t.tileN()) }

func (j job) tiledBlocks(t threadTiling) int64 {
	return j.batch() * j.heads() * ops.CeilDiv(j.queries(), t.queries()) * j.tiledChunks(t)
}

func (t threadTiling) Knobs() map[string]int64 {
	return map[string]int64{"threads": t.threads, "rows_per_thread": t.rowsPerThread}
}

// tiledCosts are the costs of a score, if it is 1 with 128 threads of 4 rows each.
type tiledCosts struct{ OneRow, TwoRows, Threads256 float64 }

// acrossColumns returns a tiling as wide as suits the result, which has no rows yet.
func (j job) acrossColumns() threadTiling {
	t := threadTiling{threadsPerRow: 4, vector: ops.Alignment / j.out.Type.Compute().Size()}
	for j.valueDim() > t.tileN() && t.threadsPerRow < 16 {
		t.threadsPerRow *= 2
	}
	return t
}

// chooseThreadTiling returns the tiling with which an SM is done soonest. It takes 256 threads to keep one busy.
func (j job) chooseThreadTiling(gpu *driver.Properties) (threadTiling, *ops.Ranking) {
	t := j.acrossColumns()
	var tilings []threadTiling
	for _, each := range [][2]int64{{128, 1}, {128, 2}, {128, j.mostRows(t)}, {256, j.mostRows(t)}} {
		t.threads, t.rowsPerThread = each[0], each[1]
		if t.sharedBytes() <= gpu.SharedPerBlock && !slices.Contains(tilings, t) && t.threads <= max(2*t.tileN(), 128) { // only wide tiles gain from 256
			tilings = append(tilings, t)
		}
	}
	return ops.Choose(gpu, tiledCostsByArch, ops.RelativeTime, slices.Values(tilings), func(c *tiledCosts, t threadTiling) float64 {
		score := []float64{1: c.OneRow, 2: c.TwoRows, 4: 1}[t.rowsPerThread]
		if t.threads == 256 {
			score = c.Threads256
		}
		return max(float64(j.tiledBlocks(t))/float64(gpu.SMs), float64(256/t.threads)) * float64(t.queries()) * score
	})
}

// tensorCoreTiling returns the squarest tiling that holds a row of the result, with fewer rows if two blocks then fit an SM, or SMs would be idle.
func (j job) tensorCoreTiling(gpu *driver.Properties) threadTiling {
	t := threadTiling{threads: 256, threadsPerRow: 8, rowsPerThread: 2, vector: 2, onTensorCores: true}
	if j.valueDim() > mostPanels*t.tileN() {
		t.threadsPerRow = 16
	} else if min(j.valueDim(), j.visibleKeys()) <= 32 && j.valueDim() <= mostPanels*32 {
		t.threadsPerRow = 4
	}
	if j.panels(t) <= 2 || 2*j.tiledBlocks(t) <= gpu.SMs || 2*j.queries() <= t.queries() {
		t.threads = 128
	}
	return t
}

// hasFewQueries reports whether the queries of one head would leave most of a tile empty, or most of the GPU idle.
func (j job) hasFewQueries(gpu *driver.Properties) bool {
	t := j.acrossColumns()
	t.threads, t.rowsPerThread = 128, j.mostRows(t)
	if long := j.visibleKeys() >= 1024; j.queries() > fewQueries {
		return long && 2*j.tiledBlocks(t) <= gpu.SMs
	}
	return j.group() > 1 || j.visibleKeys() > 2*t.tileN()
}

// decodingTiling returns the least that holds a KV head's rows. Few are best spread over many keys.
func (j job) decodingTiling() threadTiling {
	t := j.acrossColumns()
	t.threads, t.rowsPerThread = 128, 1
	if j.rows() <= 16 {
		t.threadsPerRow = max(t.threadsPerRow, 8)
	}
	for t.queries() < j.rows() && t.rowsPerThread < j.mostRows(t) {
		t.rowsPerThread *= 2
	}
	return t
}

// tiledSplits returns over how many blocks to split the keys, so that they make one wave or, if lengths differ, a few.
func (j job) tiledSplits(typical job, t threadTiling, wave, rowBytes int64) int64 {
	blocks := typical.batch() * j.kvHeads() * ops.CeilDiv(typical.rows(), t.queries()) * j.tiledChunks(t)
	if (j.ragged != nil || present(j.lengths)) && typical.batch() > 1 {
		wave *= 4
	}
	affordable := (spareForPartials + j.out.Bytes()) / rowBytes / (j.batch() * j.heads() * j.queries())
	return max(min(wave/blocks, ops.CeilDiv(j.visibleKeys(), t.tileN()), affordable, mostTiledSplits), 1)
}

const mostTiledSplits = 512

// withDenseRows copies the operands whose rows lie scattered, which is worth it if they are read many times.
func (j job) withDenseRows(b *ops.Builder) job {
	for _, v := range []*ops.View{&j.q, &j.k, &j.v} {
		if v.Count() > 0 && v.Shape[dimAxis] > 1 && v.Strides[dimAxis] > v.Type.Size() {
			*v = b.AlignedCopy(*v, elementwise.Copy)
		}
	}
	return j
}

func (j job) planTiled(b *ops.Builder) error {
	typical, possible := j, max(j.keys(), j.rows()) <= maxLength
	if j.ragged != nil {
		typical = j.inEqualSequences(max(j.sequences, 1))
	}
	t, ranking := typical.chooseThreadTiling(b.GPU)
	decodes, heads := possible && b.Switch("decodes", typical.hasFewQueries(b.GPU)), j.heads()
	if decodes {
		t, ranking, heads = typical.decodingTiling(), nil, j.kvHeads()
	} else if j.out.Type == tensor.Float64 && ops.IsDataCentre(b.GPU) &&
		b.Switch("tensor_cores", min(typical.queries(), j.visibleKeys(), j.dim()) > 16 && typical.out.Count() >= 512*b.GPU.SMs) {
		t, ranking = typical.tensorCoreTiling(b.GPU), nil
	}
	t.threads, t.threadsPerRow = b.Knob("threads", t.threads, 128, 256), ops.PowerOfTwo(b.Knob("threads_per_row", t.threadsPerRow, 4, 16))
	t.rowsPerThread = b.Knob("rows_per_thread", t.rowsPerThread, 1, 4)
	if t.onTensorCores = t.onTensorCores && t.rowsPerThread == 2; t.sharedBytes() > b.GPU.SharedPerBlock {
		return b.Refuse("cannot fit the tiling %+v", t)
	}
	if !decodes && j.ragged == nil && typical.rows() > 4*t.queries() && j.keys() > 2*t.tileN() {
		j = j.withDenseRows(b)
	}
	compute, pitch := j.out.Type.Compute(), ops.RoundUp(j.valueDim(), t.vector)+t.vector
	blocksPerSM, splits, partials := 256/t.threads, int64(1), j.out
	if decodes {
		if t.rowsPerThread == 1 { // it is limited by the bytes in flight
			blocksPerSM = b.Knob("blocks_per_sm", max(min((2+ops.Bit(j.panels(t) == 1))*128/t.threads, b.GPU.SharedPerBlock/t.sharedBytes()), 1), 1, 4)
		}
		splits = b.Knob("kv_splits", j.tiledSplits(typical, t, blocksPerSM*b.GPU.SMs, pitch*compute.Size()), 1, mostTiledSplits)
	}
	if splits > 1 {
		partials = b.Scratch(tensor.Dense(compute, tensor.Shape{j.batch(), j.heads(), j.queries(), splits * pitch}, nil))
	}
	split := new(ops.Params).Struct("partials", headsOf(partials, j.ragged != nil)).Divisor("splits", splits).Int("pitch", pitch)
	chunks := j.tiledChunks(t)
	list, tiles := j.rowTiles(b, t.queries(), heads)
	g := ops.Grid(tiles*splits*chunks, 1, t.threads)
	g.Shared = t.sharedBytes()
	kernel := j.kernel(tiled, "tiled", "AttentionTiled", ops.Config{
		"Threads": t.threads, "ThreadsPerRow": t.threadsPerRow, "RowsPerThread": t.rowsPerThread, "Vectorized": j.vectorized(), "Decodes": decodes, "Panels": j.panels(t),
		"OnTensorCores": t.onTensorCores,
		"BlocksPerSM":   blocksPerSM, "PromotionInterval": b.PromotionInterval(ops.CeilDiv(j.visibleKeys(), splits), t.tileN(), float32Chain>>(2*ops.Bit(t.onTensorCores))),
	})
	kernel.Ranking = ranking
	kernel.NoPDL = !decodes && blocksPerSM > 1 && j.visibleKeys() >= 256 // or long blocks would crowd onto some SMs
	b.Launch(kernel, g, new(ops.Params).Struct("job", j.params()).Divisor("chunks", chunks).Struct("list", list).Struct("split", split))
	if splits == 1 {
		return nil
	}
	vectors, lanes := ops.CeilDiv(j.valueDim(), t.vector), int64(4)<<(3*ops.Bit(splits > 32))
	items := j.batch() * j.heads() * j.queries() * vectors
	if items > ops.MaxCoordinate {
		return b.Refuse("cannot split the keys of so large a result")
	}
	b.Launch(j.kernel("tiled_merge", "tiled_merge", "AttentionTiledMerge", ops.Config{"Lanes": lanes}), ops.Grid(items, 128/lanes, 128),
		new(ops.Params).Struct("job", j.params()).Struct("split", split).Int("items", items).
			Divisor("vectors", vectors).Divisor("queries", j.queries()).Divisor("heads", j.heads()))
	return nil
}
