package conv

import (
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// This file plans kernels/conv/strips.cuh.

const (
	mostStripMove   = 1 << 16 // of a stride, a padding and a dilation
	mostStripStride = 32      // in taps, between the windows of a strip
	stripLimits     = "needs strides, paddings and dilations of at most 2^16, at most 2^33 results, and at most 2 GiB in an image and in the weights"
)

// suitsStrips reports whether a thread's places and steps fit 32 bits.
func (j job) suitsStrips() bool {
	span := j.weight.Count() * j.weight.Type.Size()
	for i := range 2 {
		if max(j.stride[i], j.padding[i], j.dilation[i]) > mostStripMove {
			return false
		}
		span = max(span, magnitude(byteStride(j.x, heightAxis+i))*j.dilation[i])
	}
	for _, v := range []ops.View{j.x, j.out, j.weight} {
		for axis := channelAxis; axis <= widthAxis; axis++ {
			span = max(span, magnitude(byteStride(v, axis))*v.Shape[axis])
		}
	}
	return span <= math.MaxInt32 && j.out.Count() <= 8*maxSide
}

// stripTiling is the shape of the kernel for a call.
type stripTiling struct {
	job                       // with the strips along its width
	channelsInner             bool
	groups, outputs, channels int64 // of a thread
	length, taps              int64
	spacing, stripStride      int64 // between a strip's results, and between their windows in taps
}

// channelVectors reports whether so many neighbouring channels of a view are one aligned access.
func channelVectors(v ops.View, vector int64) bool {
	unit := ops.Unit(vector*v.Type.Size()) / v.Type.Size()
	return vector == 1 || (v.Shape[channelAxis]%vector == 0 && ops.InVectors(exchanged(v, channelAxis, widthAxis), unit))
}

// evenly returns the least share that covers count in as few shares as most does.
func evenly(count, most int64) int64 { return ops.CeilDiv(count, ops.CeilDiv(count, max(most, 1))) }

// largestDivisor returns that of n, up to most.
func largestDivisor(n, most int64) int64 {
	for n%most != 0 {
		most--
	}
	return most
}

// hasInnerChannels reports whether a view has several channels, and they lie closer together than its pixels.
func hasInnerChannels(v ops.View) bool {
	for axis := heightAxis; axis <= widthAxis; axis++ {
		if v.Shape[axis] > 1 && magnitude(v.Strides[axis]) <= magnitude(v.Strides[channelAxis]) {
			return false
		}
	}
	return v.Shape[channelAxis] > 1
}

func (j job) chooseStripTiling() stripTiling {
	t := stripTiling{job: j, groups: 1, channels: 1}
	t.channelsInner = hasInnerChannels(j.x) || (j.x.Shape[channelAxis] == 1 && hasInnerChannels(j.out))
	// A strip should run along the filter's longer side. But if pixels are innermost, it had better leave a row to the lanes.
	filter, to, size := sides(j.weight), sides(j.out), j.x.Type.Size()
	down := filter[0] > filter[1] || to[1] == 1
	if !t.channelsInner {
		down = 4*filter[0] > filter[1] && min(to[0], 4) >= min(to[1], 4)
	}
	if down && to[0] > 1 {
		t.job = j.transposed()
	}

	room := 256 / max(size, 4) // for sums, and again for inputs
	channels, outputs := j.weight.Shape[channelAxis], j.outputs()
	t.outputs = largestDivisor(outputs, room/8)
	switch {
	case t.channelsInner && channels > 1:
		for t.channels = min(ops.Alignment/size, channels&-channels); !channelVectors(j.x, t.channels); {
			t.channels /= 2
		}
	case t.channelsInner && outputs <= 2:
		for t.groups = min(8/size, 4/outputs); !channelVectors(j.x, t.groups); {
			t.groups /= 2
		}
	}

	common := t.stride[1]
	for other := t.dilation[1]; other != 0; {
		common, other = other, common%other
	}
	t.spacing, t.stripStride = t.dilation[1]/common, t.stride[1]/common
	longest, patch := min(room/(t.groups*t.outputs), 16), min(room/(t.groups*t.channels), 32)
	results := ops.CeilDiv(t.out.Shape[widthAxis], t.spacing)
	t.taps = evenly(t.weight.Shape[widthAxis], patch/2)
	switch {
	case t.stripStride > mostStripStride:
		t.length, t.stripStride = 1, 1
	case t.stripsFirst() && (j.terms() <= 16 || 2*t.stripStride >= t.taps):
		// The windows share too little to pay for scattered loads and stores, so a warp's strips interleave.
		t.length = evenly(results, min(longest, patch/t.taps))
		lanes := evenly(ops.CeilDiv(results, t.length), ops.WarpSize)
		t.spacing, t.stripStride = t.spacing*lanes, t.stripStride*lanes
	default:
		if t.stripsFirst() {
			longest = min(longest, 16/min(size, 4)) // the lanes' loads are a strip apart
		}
		t.length = evenly(results, min(longest, (patch-t.taps)/min(t.stripStride, t.taps)+1))
	}
	return t
}

// stripsFirst reports whether neighbouring threads take strips of one row.
func (t stripTiling) stripsFirst() bool {
	return !t.channelsInner && (t.x.Shape[heightAxis] == 1 || magnitude(t.x.Strides[widthAxis]) < magnitude(t.x.Strides[heightAxis]))
}

func (t stripTiling) vectors() int64 { return t.out.Shape[channelAxis] / (t.groups * t.outputs) }

func (t stripTiling) strips() int64 {
	return ops.CeilDiv(t.out.Shape[widthAxis], t.length*t.spacing) * min(t.spacing, t.out.Shape[widthAxis])
}

func (t stripTiling) items() int64 {
	return t.out.Shape[batchAxis] * t.out.Shape[heightAxis] * t.strips() * t.vectors()
}

// steps returns how many a strip has across the channels and along a row of the filter, and in all.
func (t stripTiling) steps() (channels, taps, all int64) {
	channels, taps = t.weight.Shape[channelAxis]/t.channels, ops.CeilDiv(t.weight.Shape[widthAxis], t.taps)
	return channels, taps, channels * taps * t.weight.Shape[heightAxis]
}

// filling returns the tiling with as many threads as fill the GPU, and the lanes and slices that share a strip.
func (t stripTiling) filling(gpu *driver.Properties) (_ stripTiling, lanes, slices int64) {
	const threads = 256
	channelSteps, _, steps := t.steps()
	lanes, slices = 1, 1
	// Lanes that would read different groups read neighbouring channels of one instead.
	for t.channelsInner && lanes < 8 && 2*lanes*t.job.outputs()/t.outputs <= channelSteps && 8*lanes <= steps {
		lanes *= 2
	}
	for t.items()*lanes*slices < threads*gpu.SMs*3/2 {
		long := steps >= 8*lanes*slices
		switch {
		case long && t.channelsInner && lanes < min(channelSteps, ops.WarpSize):
			lanes *= 2
		case long && slices*ops.WarpSize < threads:
			slices *= 2
		case t.length > 1:
			t.length = ops.CeilDiv(t.length, 2)
		case long && lanes < ops.WarpSize && 2*t.items()*lanes*slices < threads*gpu.SMs: // although their loads do not coalesce
			lanes *= 2
		default:
			return t, lanes, slices
		}
	}
	return t, lanes, slices
}

// packsWeights reports whether the weights need their outputs innermost, for a thread's to be one access or for a warp's to
// lie close together.
func (t stripTiling) packsWeights() bool {
	return t.groups*t.outputs > 1 || (t.channelsInner && t.vectors() > 4)
}

func (j job) planStrips(b *ops.Builder) error {
	t, lanes, slices := j.chooseStripTiling().filling(b.GPU)
	t.outputs, t.length, t.taps = b.Knob("outputs_per_thread", t.outputs, 1, 16), b.Knob("strip_length", t.length, 1, 32), b.Knob("taps", t.taps, 1, 32)
	t.groups = b.Knob("groups_per_thread", t.groups, 1, 8)
	lanes, slices = b.Knob("lanes", lanes, 1, ops.WarpSize), b.Knob("slices", slices, 1, 8)
	outputs, width, size := j.outputs(), t.groups*t.outputs, j.x.Type.Size()
	threads := b.Knob("threads", 128<<ops.Bit(slices > 1), 128, 256)
	switch {
	case outputs%t.outputs != 0:
		return b.Refuse("needs outputs_per_thread to divide a group's %d", outputs)
	case t.groups > 1 && (t.outputs < outputs || j.weight.Shape[channelAxis] > 1 || !channelVectors(j.x, t.groups)):
		return b.Refuse("cannot reach these groups in vectors of %d", t.groups)
	case ops.PowerOfTwo(lanes*slices) != lanes*slices || slices*ops.WarpSize > threads:
		return b.Refuse("needs lanes and slices to be powers of two, and a warp for each slice")
	case t.length > 1 && t.stripStride*t.dilation[1] != t.spacing*t.stride[1]:
		return b.Refuse("needs a strip_length of 1 at this stride")
	}
	for slices > 1 && t.length*width*threads/lanes*max(size, 4) > 48<<10 { // for the slices' sums
		t.length = ops.CeilDiv(t.length, 2)
	}

	if t.taps = min(t.taps, t.weight.Shape[widthAxis]); t.packsWeights() {
		packed := b.Scratch(tensor.Dense(t.weight.Type, t.weight.Shape, []int{heightAxis, widthAxis, channelAxis, batchAxis}))
		elementwise.Copy(b, packed, t.weight)
		t.weight = packed
	}
	inner := int64(1)
	if t.channelsInner {
		inner = evenly(t.vectors(), ops.WarpSize/lanes)
		if whole := ops.WarpSize / lanes; t.vectors()%whole == 0 {
			inner = whole
		}
	}
	outer := ops.CeilDiv(t.vectors(), inner)
	items := t.items() / t.vectors() * inner * outer
	if items > math.MaxInt32 {
		return b.Refuse("needs %d threads for this input, and has at most %d", items, math.MaxInt32)
	}
	channelSteps, tapSteps, steps := t.steps()
	chain, terms := int64(256), t.channels*t.taps
	if size == 2 {
		chain = ops.MaxChain(j.x.Type)
	}
	interval := b.PromotionInterval(ops.CeilDiv(steps, lanes*slices)*terms, terms, chain)
	patch := (t.length-1)*min(t.stripStride, t.taps) + t.taps
	registers := (t.length*width<<ops.Bit(interval > 0)+patch*t.groups*t.channels+2*width)*max(size/4, 1) + 56
	b.Launch(t.kernel("strips", "ConvStrips", ops.Config{
		"Groups": t.groups, "Outputs": t.outputs, "Channels": t.channels, "Length": t.length, "Stride": max(t.stripStride*ops.Bit(t.length > 1), 1),
		"Taps": t.taps, "LastTaps": t.weight.Shape[widthAxis] - (tapSteps-1)*t.taps, "Lanes": lanes, "Slices": slices, "Threads": threads,
		"TapStep": byteStride(t.weight, widthAxis) / size, "ChannelStep": byteStride(t.weight, channelAxis) / size,
		"StripsFirst": t.stripsFirst(), "VectorStore": width > 1 && channelVectors(t.out, width), "PromotionInterval": interval,
		"BlocksPerSM": b.Knob("blocks_per_sm", min(max(65536/threads/registers, 1), 512/threads), 1, 8),
	}), ops.Grid(items, threads/lanes/slices, threads), t.params().
		Int("items", items).Int("steps", steps).Int("channels", j.weight.Shape[channelAxis]).Int("vectors", t.vectors()).
		Int("column_step", byteStride(t.x, widthAxis)).Int("x_step", t.dilation[1]*byteStride(t.x, widthAxis)).
		Int("out_step", t.spacing*byteStride(t.out, widthAxis)).
		Divisor("inner_vectors", inner).Divisor("outer_vectors", outer).Divisor("rows", t.out.Shape[heightAxis]).Divisor("strips", t.strips()).
		Divisor("spacing", min(t.spacing, t.out.Shape[widthAxis])).Divisor("outputs", outputs).
		Divisor("channel_steps", channelSteps).Divisor("tap_steps", tapSteps))
	return nil
}

// byteStride returns an axis's stride, or zero if it has one element.
func byteStride(v ops.View, axis int) int64 { return v.Strides[axis] * ops.Bit(v.Shape[axis] > 1) }
