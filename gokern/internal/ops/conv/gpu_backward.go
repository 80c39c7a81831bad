package conv

import (
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

const backwardThreads = 128

func (j backward) planGPU(b *ops.Builder) error {
	if j.x.Type == tensor.Float64 || max(j.pixels(), j.x.Count()/j.groups, j.groups*(j.taps()+1)) > maxSide/2 {
		return b.Refuse("needs a type other than float64, and at most 2^29 pixels and weights")
	}
	if wanted := j.dense(j.out.Shape); !wanted.SameElements(j.out.Layout) {
		grad := b.Scratch(wanted)
		elementwise.Copy(b, grad, j.out)
		j.out = grad
	}
	if j.weightGrad.Present() || j.biasGrad.Present() {
		_ = b.Part("filter", func(b *ops.Builder) error { j.planFilterGradient(b); return nil })
	}
	if !j.xGrad.Present() {
		return nil
	}
	return b.Part("input", func(b *ops.Builder) error {
		if j.stride != [2]int64{1, 1} {
			return j.planTransposed(b)
		}
		flipped, _ := j.phase([2]int64{})
		return flipped.planDepthwise(b)
	})
}

// withRows returns the job with something to slide down, if it is 1-D: the signal if the channels are innermost, and
// otherwise the batch.
func (j job) withRows() (turned job, transposed bool) {
	switch {
	case max(j.x.Shape[heightAxis], j.out.Shape[heightAxis], j.weight.Shape[heightAxis]) > 1 || j.padding[0] > 0:
		return j, false
	case j.channelsInner():
		return j.transposed(), true
	}
	j.x, j.out, j.stride[0] = exchanged(j.x, batchAxis, heightAxis), exchanged(j.out, batchAxis, heightAxis), 1
	return j, false
}

// planTransposed plans kernels/conv/transposed.cuh.
func (j backward) planTransposed(b *ops.Builder) error {
	t := j.job
	t.x = j.xGrad
	t, _ = t.withRows()
	channels, tileH, tileW, inner := int64(1), int64(8), t.stride[1], int64(1)
	if t.channelsInner() {
		weight := b.Scratch(tensor.Dense(t.weight.Type, t.weight.Shape, []int{heightAxis, widthAxis, channelAxis, batchAxis}))
		elementwise.Copy(b, weight, t.weight)
		for channels = 8 / t.x.Type.Size(); channels > 1 && (!t.inVectors(channels) || channels*t.taps() > 64); {
			channels /= 2
		}
		t.weight, inner = weight, t.groups/channels
		if tileW = min(ops.RoundUp(t.x.Shape[widthAxis], t.stride[1]), 4); tileW > 2 {
			tileH = 2
		}
	}
	tileH, tileW = b.Knob("tile_h", tileH, t.stride[0], 16), b.Knob("tile_w", tileW, t.stride[1], 16)
	t.x, t.out = t.out, t.x
	to, vectors := sides(t.out), t.groups/channels
	tilesW := ops.CeilDiv(to[1], tileW)
	strips := t.out.Shape[batchAxis] * vectors * tilesW
	rows := max(to[0]/ops.CeilDiv(4*b.GPU.SMs*b.GPU.ThreadsPerSM, strips), 2*t.weight.Shape[heightAxis])
	rows = b.Knob("rows_per_thread", ops.RoundUp(ops.CeilDiv(to[0], ops.CeilDiv(to[0], rows)), tileH), tileH, maxSide)
	tilesH := ops.CeilDiv(to[0], rows)
	if strips*tilesH > math.MaxInt32 {
		return b.Refuse("needs %d threads for this input, and has at most %d", strips*tilesH, math.MaxInt32)
	}
	b.Launch(t.kernel("transposed", "ConvTransposed", t.filter().With(ops.Config{
		"PhaseH": t.padding[0] % t.stride[0], "PhaseW": t.padding[1] % t.stride[1], "Channels": channels, "TileH": tileH, "TileW": tileW,
	})), ops.Grid(strips*tilesH, backwardThreads, backwardThreads), t.params().Int("items", strips*tilesH).Int("rows_per_thread", rows).
		Divisor("inner_vectors", inner).Divisor("tiles_w", tilesW).Divisor("tiles_h", tilesH).Divisor("outer_vectors", vectors/inner))
	return nil
}

// columnRun returns how many neighbouring columns of a view are one aligned access, up to most.
func columnRun(v ops.View, most int64) int64 {
	run := min(most&-most, 8/v.Type.Size()<<ops.Bit(v.Type.Size() > 2))
	for run > 1 && (!ops.InVectors(v, run) || v.Shape[widthAxis]%run != 0) {
		run /= 2
	}
	return run
}

// filterTiling is the shape of kernels/conv/filter_gradient.cuh for a call.
type filterTiling struct{ channels, tileW, prefetchRows int64 }

// runs returns the columns in a load of x and of grad, and those of x before a tile's first.
func (j job) runs(t filterTiling) (x, grad, skew int64) {
	if t.channels > 1 {
		return 1, 1, 0
	}
	x, grad = columnRun(j.x, t.tileW*j.stride[1]), columnRun(j.out, t.tileW)
	return x, grad, -j.padding[1] & (x - 1)
}

func (j job) filterRegisters(t filterTiling) int64 {
	filter := sides(j.weight)
	x, grad, skew := j.runs(t)
	patchW := (t.tileW-1)*j.stride[1] + filter[1]
	words := func(columns, run int64) int64 {
		return ops.CeilDiv(columns, run) * ops.CeilDiv(run*t.channels*j.x.Type.Size(), 4)
	}
	step := j.stride[0]*words(skew+patchW, x) + words(t.tileW, grad)
	widened := ops.Bit(j.x.Type.Size() == 2) * j.stride[0] * patchW * t.channels
	return (j.taps()+1+ops.CeilDiv(filter[0], j.stride[0])*t.tileW)*t.channels + t.prefetchRows*step + widened + 44
}

func (j job) chooseFilterTiling(gpu *driver.Properties) filterTiling {
	most := 240 + 10*ops.Bit(gpu.Arch == 90) // registers; the estimate is Hopper's
	t := filterTiling{1, min(ops.PowerOfTwo(j.out.Shape[widthAxis]), 4), 1}
	if j.channelsInner() {
		t.channels = 2 << ops.Bit(t.tileW == 1)
	} else if j.taps() > 9 && j.out.Shape[widthAxis] > 4 {
		t.tileW = 8
	}
	for !j.inVectors(t.channels) || (t.channels > 1 && j.filterRegisters(t) > most) {
		t.channels /= 2
	}
	for t.tileW > 1 && j.filterRegisters(t) > most {
		t.tileW /= 2
	}
	ahead := 8 >> ops.Bit(t.tileW > 1) / j.stride[0]
	if j.taps() > 16 {
		ahead = 2 // a row's arithmetic already outlasts a load
	}
	for t.prefetchRows < ahead && j.filterRegisters(filterTiling{t.channels, t.tileW, t.prefetchRows + 1}) <= most {
		t.prefetchRows++
	}
	return t
}

// stepsPerThread returns the share of all steps with which the waves of blocks end soonest. A share costs a few steps more to
// start and to sum, and is at most longest, which bounds the drift of its sums.
func stepsPerThread(all, longest int64, waves func(shares int64) int64) (best int64) {
	const overhead = 8
	least := int64(math.MaxInt64)
	for steps := min(all, longest); steps > 0; steps-- {
		if cost := waves(ops.CeilDiv(all, steps)) * (steps + overhead); cost < least {
			best, least = steps, cost
		}
	}
	return best
}

func (j backward) planFilterGradient(b *ops.Builder) {
	filterGrad, biasGrad := j.weightGrad, j.biasGrad
	if !filterGrad.Present() { // one tap is the least work that also sums the bias
		j.weight = stepped(stepped(j.weight, heightAxis, 0, -1), widthAxis, 0, -1)
		j.x, j.stride, j.padding, filterGrad = j.out, j.dilation, [2]int64{}, j.weight
	} else if !biasGrad.Present() {
		biasGrad = filterGrad
	}
	f, transposed := j.withRows()
	if transposed {
		filterGrad = exchanged(filterGrad, heightAxis, widthAxis)
	}
	t := f.chooseFilterTiling(b.GPU)
	if channels := b.Knob("vector_width", t.channels, 1, 8); f.inVectors(channels) {
		t.channels = channels
	}
	t.tileW, t.prefetchRows = b.Knob("tile_w", t.tileW, 1, 16), b.Knob("prefetch_rows", t.prefetchRows, 1, 16)
	vectors := f.groups / t.channels
	lanes, tilesW := f.lanes(vectors), ops.CeilDiv(f.out.Shape[widthAxis], t.tileW)
	channelBlocks := ops.CeilDiv(vectors, lanes)
	blocksPerSM := b.Knob("blocks_per_sm", min(max(512/ops.RoundUp(f.filterRegisters(t), 8), 2), 8), 1, 8)

	// The steps before first, and those after the end of both arrays, would read only padding of x.
	open, rows := ops.CeilDiv(f.weight.Shape[heightAxis], f.stride[0]), f.out.Shape[heightAxis]
	end := max(min(ops.CeilDiv(f.x.Shape[heightAxis]+f.padding[0], f.stride[0]), rows+open-1), rows)
	first := min(f.padding[0]/f.stride[0], open-1, end-1)
	all := f.x.Shape[batchAxis] * (end - first)
	parts := func(shares int64) int64 { return ops.CeilDiv(shares*tilesW, backwardThreads/lanes) }
	steps := b.Knob("rows_per_thread", stepsPerThread(all, 1024/t.tileW, func(shares int64) int64 {
		return ops.CeilDiv(parts(shares)*channelBlocks, blocksPerSM*b.GPU.SMs)
	}), 1, 1<<20)
	partials := b.Scratch(tensor.Dense(tensor.Float32, tensor.Shape{parts(ops.CeilDiv(all, steps)), (f.taps() + 1) * f.groups}, nil))

	runOfX, runOfGrad, skew := f.runs(t)
	b.Launch(f.kernel("filter_gradient", "ConvFilterGradient", f.filter().With(ops.Config{
		"Channels": t.channels, "TileW": t.tileW, "PrefetchRows": t.prefetchRows, "Lanes": lanes, "BlocksPerSM": blocksPerSM,
		"StaticStride": f.staticStride(b, t.tileW), "RunOfX": runOfX, "RunOfGrad": runOfGrad, "Skew": skew,
	})), ops.Grid(partials.Shape[0]*channelBlocks, 1, backwardThreads), new(ops.Params).Struct("x", images(f.x)).Struct("grad", images(f.out)).
		Address("partials", partials).Int("padding", f.padding[:]...).Int("channels", f.groups).Int("first_step", first).Int("all_steps", all).
		Int("steps_per_thread", steps).Divisor("channel_blocks", channelBlocks).Divisor("tiles_w", tilesW).Divisor("steps", end-first))
	b.Launch(f.kernel("filter_sums", "ConvFilterSums", ops.Config{}), ops.Grid(partials.Shape[1], ops.WarpSize, 256),
		new(ops.Params).Struct("filter", images(filterGrad)).Address("bias", biasGrad).Address("partials", partials).Stride("bias_step", biasGrad, 0).
			Bool("has_filter", j.weightGrad.Present()).Bool("has_bias", j.biasGrad.Present()).Int("parts", partials.Shape[0]).
			Int("sums", partials.Shape[1]).Divisor("channels", f.groups))
}
