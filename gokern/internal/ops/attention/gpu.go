package attention

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// Limits of the kernels on tensor cores, which count keys and rows in 32 bits.
const (
	maxHeadDim = 1024
	maxLength  = 1 << 29
)

// mostColumns is how many of a result a warp has the registers for.
const mostColumns = 256

func (j job) planGPU(b *ops.Builder) error {
	if j.ragged != nil && !j.countsIn32Bits() {
		return b.Refuse("needs at most %d sequences, pages, keys, and tokens times heads", maxLength)
	}
	variant := b.Variant
	if variant == ops.Default {
		variant = j.fastest(b.GPU)
	}
	switch variant {
	case naive:
		j.planNaive(b)
		return nil
	case tiled:
		return j.planTiled(b)
	}
	if why := j.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	return j.withAlignedRows(b, func(j job) error {
		switch {
		case j.ragged != nil:
			return j.planRagged(b, variant)
		case variant == wgmma:
			return j.planWgmma(b, 0)
		}
		return j.planMma(b, variant)
	})
}

func (j job) fastest(gpu *driver.Properties) ops.Variant {
	workTiles := j.batch() * j.heads() * ops.CeilDiv(j.queries(), 64)
	switch {
	case j.refusal(gpu, mma) != "" || (j.precision == ops.TF32x3 && !ops.IsDataCentre(gpu)):
		return tiled
	case j.ragged != nil && j.onlyDecodes(gpu):
		return decode
	case j.ragged == nil && (j.queries() <= 16 || (j.visibleKeys() >= 1024 && (j.rows() <= 64 || 4*workTiles <= gpu.SMs))):
		return decode
	case j.refusal(gpu, wgmma) == "":
		return wgmma
	}
	return mma
}

// refusal returns why a variant on tensor cores cannot serve the call, if it cannot.
func (j job) refusal(gpu *driver.Properties, variant ops.Variant) string {
	switch {
	case variant == wgmma && gpu.Arch != 90:
		return fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case gpu.Arch < 80 && (j.out.Type != tensor.Float16 || (j.dim()|j.valueDim())*j.k.Type.Size()%ops.Alignment != 0):
		return fmt.Sprintf("needs sm_80 or later, or float16 in heads of a multiple of 16 bytes, but this GPU is sm_%d", gpu.Arch)
	case variant == wgmma && j.out.Type.Size() > 2:
		return fmt.Sprintf("needs a 16-bit type, but the type is %v", j.out.Type)
	case variant == wgmma && j.fp8() && max(j.dim(), j.valueDim()) > mostColumns:
		return fmt.Sprintf("needs head sizes up to %d for an FP8 cache", mostColumns)
	case j.out.Type.Size() > 2 && (j.precision != ops.TF32x3 || j.fp8()):
		return fmt.Sprintf(`needs a 16-bit type, or float32 throughout with precision="tf32x3", but the type is %v`, j.out.Type)
	case j.dim() == 0 || max(j.dim(), j.valueDim()) > maxHeadDim:
		return fmt.Sprintf("needs head sizes from 1 to %d, but they are %d and %d", maxHeadDim, j.dim(), j.valueDim())
	case variant != wgmma && j.warpSharedBytes(warpTiling{1, 1, 16, 2}) > gpu.SharedPerBlock:
		return fmt.Sprintf("cannot fit heads of %d and %d in this GPU's shared memory", j.dim(), j.valueDim())
	case j.keys() == 0 || max(j.keys(), j.rows()) > maxLength:
		return fmt.Sprintf("needs from 1 to %d keys, and no more queries than that for a KV head", maxLength)
	case j.ragged != nil:
		return j.raggedRefusal(variant)
	}
	return ""
}

// rows returns how many queries read one head of k and v.
func (j job) rows() int64 { return j.queries() * j.group() }

// visibleKeys returns how many keys the queries of one sequence can see between them.
func (j job) visibleKeys() int64 {
	switch {
	case j.causal == topLeft:
		return min(j.keys(), j.queries())
	case j.window > 0:
		return min(j.keys(), j.window+j.queries()-1)
	}
	return j.keys()
}

// chunksOf returns into how many chunks the columns of a result are cut, each of which one warp can hold.
func chunksOf(columns int64) int64 { return max(ops.CeilDiv(columns, mostColumns), 1) }

// inChunks pads a head size to that many equal chunks. Each begins a line of shared memory.
func (j job) inChunks(columns, chunks int64) int64 {
	switch size := j.k.Type.Size(); {
	case chunks > 1:
		return ops.RoundUp(columns, chunks*128/size)
	case size == 2:
		return ops.RoundUp(columns, 16)
	}
	return ops.RoundUp(columns, 32)
}

// padded returns the head sizes as the tensor cores take them.
func (j job) padded() (headDim, headDimV int64) {
	return j.inChunks(j.dim(), 1), j.inChunks(j.valueDim(), chunksOf(j.valueDim()))
}

// headTileBytes returns the size of a HeadTile of kernels/attention/softmax.cuh.
func headTileBytes(rows, headDimV int64) int64 { return rows * ops.RoundUp(headDimV, 64) * 2 }

// storedTileBytes does the same for a StoredTile of kernels/attention/products.cuh.
func storedTileBytes(t tensor.DType, rows, columns int64) int64 {
	return headTileBytes(rows, columns*t.Size()/2)
}

// withAlignedRows plans a job whose rows are all aligned. An array with others goes through scratch.
func (j job) withAlignedRows(b *ops.Builder, plan func(job) error) error {
	for _, v := range []*ops.View{&j.q, &j.k, &j.v} {
		*v = b.Aligned("attention", *v)
	}
	out := j.out
	if ops.TMAStorable(out) {
		return plan(j)
	}
	j.out = b.AlignedScratch(out)
	err := plan(j)
	elementwise.Copy(b, out, j.out)
	return err
}

// pairedMask reports whether each two neighbours of the mask are one aligned access. A window's tiles start anywhere.
func (j job) pairedMask() bool {
	return present(j.mask) && j.window == 0 && j.keys()%2 == 0 && ops.InVectors(j.mask, 2)
}

// form is a JobForm of kernels/attention/job.cuh.
type form string

const plainJob form = "plain_job"

func (j job) form() form {
	switch {
	case j.paged():
		return "paged_job"
	case j.ragged != nil:
		return "packed_job"
	case j.capped() || present(j.sinks) || present(j.lse) || j.drops():
		return "extended_job"
	}
	return plainJob
}

func (j job) kernel(name any, header, design string, config ops.Config) ops.Kernel {
	var mask any = j.mask.Type
	if !present(j.mask) {
		mask = "NoMask"
	} else if j.mask.Type == tensor.Bool {
		mask = tensor.Uint8
	}
	config = ops.Config{"Element": j.out.Type, "Cache": j.k.Type, "Mask": mask, "Form": j.form(), "Capped": j.capped(), "Drops": j.drops()}.With(config)
	prefix := "attention"
	if j.paged() {
		prefix, config["Page"] = "paged_attention", j.table.Type
	} else if j.ragged != nil {
		prefix, config["Page"] = "attention_varlen", tensor.Int32
	}
	types := j.out.Type.Short()
	if j.fp8() {
		types += "_" + j.k.Type.Short()
	}
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", prefix, name, types), Header: "attention/" + header + ".cuh", Design: design, Config: config,
	}
}

// headsOf returns a Heads of kernels/attention/job.cuh. If it is packed, a sequence's first token serves as its batch index.
func headsOf(v ops.View, packed bool) *ops.Params {
	batch := batchAxis
	if packed {
		batch = lengthAxis
	}
	return new(ops.Params).Address("data", v).
		Stride("batch", v, batch).Stride("head", v, headAxis).Stride("row", v, lengthAxis).Stride("column", v, dimAxis)
}

// orOut returns an array, or the result to stand in for one that the call lacks.
func (j job) orOut(v ops.View) ops.View { return v.Or(j.out) }

// withVector appends a vector's address, and its stride and its elements' size in bytes, which are zero if it is absent.
func (j job) withVector(p *ops.Params, v ops.View, data, step, size string) *ops.Params {
	if present(v) {
		return p.Address(data, v).Int(step, v.Strides[0]).Int(size, v.Type.Size())
	}
	return p.Address(data, j.out).Int(step, 0).Int(size, 0)
}

// params returns an AttentionJob.
func (j job) params() *ops.Params {
	window, packed := j.window, j.ragged != nil
	if window == 0 {
		window = j.queries() + j.keys() + 1024 // beyond any tile
	}
	p := new(ops.Params).Struct("out", headsOf(j.out, packed)).Struct("q", headsOf(j.q, packed)).
		Struct("k", headsOf(j.k, packed && !j.paged())).Struct("v", headsOf(j.v, packed && !j.paged())).Struct("mask", headsOf(j.orOut(j.mask), false))
	j.withVector(p, j.lengths, "lengths", "length_step", "length_size").
		Int("queries", j.queries()).Int("keys", j.keys()).Int("head_dim", j.dim()).Int("head_dim_v", j.valueDim()).
		Int("alignment", int64(j.causal)).Int("window", window).Divisor("group", j.group()).Divisor("kv_heads", j.kvHeads()).
		Number("scale", j.scale, tensor.Float64)
	if j.form() == plainJob {
		return p
	}
	if j.capped() {
		p.Number("softcap", j.softcap, tensor.Float64)
	} else {
		p.Int("softcap", 0)
	}
	j.withVector(p, j.sinks, "sinks", "sink_step", "sink_size").Struct("lse", headsOf(j.orOut(j.lse), packed)).Bool("has_lse", present(j.lse))
	if packed {
		j.withSequences(p)
	}
	if j.fp8() {
		p.HeadScales(j.scales)
	}
	if j.drops() {
		p.Number("probability", j.dropout, tensor.Float64).Address("seed", j.seed)
	}
	return p
}

// rowTiles returns the tiles of so many rows of one of so many heads, as the kernels on plain cores take them, and their most.
func (j job) rowTiles(b *ops.Builder, rows, heads int64) (list *ops.Params, count int64) {
	if j.ragged != nil {
		return j.planTileList(b, rows, heads, 0)
	}
	tiles := ops.CeilDiv(j.queries()*(j.heads()/heads), rows)
	return new(ops.Params).Divisor("tiles", tiles).Divisor("heads", heads), j.batch() * heads * tiles
}

func (j job) planNaive(b *ops.Builder) {
	chunks := ops.CeilDiv(j.valueDim(), 128)
	list, rows := j.rowTiles(b, 1, j.heads())
	b.Launch(j.kernel(naive, "naive", "AttentionNaive", nil), ops.Grid(rows*chunks, 4, 128),
		new(ops.Params).Struct("job", j.params()).Int("count", rows*chunks).Divisor("chunks", chunks).Struct("list", list))
}
