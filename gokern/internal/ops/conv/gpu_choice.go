package conv

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file chooses the default variant. Its times are nanoseconds on an H100, from first principles, and only have to tell
// which design is plainly the wrong one.

const bytesPerNs = 2500

func (j job) fastest(gpu *driver.Properties) ops.Variant {
	if j.refusal(gpu, depthwise) == "" {
		// A thread of conv/planes.cuh has 16 results or more, for which a small call would wait if the filter is large.
		if rowMajor(j.x) && j.taps() > 32 && j.out.Count() < 2048*gpu.SMs && j.refusal(gpu, strips) == "" {
			return strips
		}
		return depthwise
	}
	product := registerTiled
	if j.refusal(gpu, implicitGemm) == "" && j.tensorCoresPay(gpu) {
		product = implicitGemm
	}
	const clearly = 0.8
	switch {
	case j.refusal(gpu, product) != "":
		return direct
	case j.refusal(gpu, strips) != "" && j.outputs()*j.weight.Shape[channelAxis] < 16:
		return direct
	case j.outputs() >= 64 && j.weight.Shape[channelAxis] >= 16 && j.pixels() >= 256: // which fill tiles
	case j.refusal(gpu, strips) == "" && j.stripsTime(gpu) < clearly*j.productTime(gpu, product == implicitGemm):
		return strips
	}
	return product
}

func (j job) tensorCoresPay(gpu *driver.Properties) bool {
	switch {
	case j.x.Type.Size() == 2:
		return true
	case j.x.Type == tensor.Float64 || j.precision == ops.TF32x3:
		return ops.IsDataCentre(gpu)
	}
	return ops.WideningPays(gpu) && j.weight.Shape[channelAxis]%4 == 0
}

func bytesOf(v ops.View) float64 { return float64(v.Count() * v.Type.Size()) }

func (j job) memoryTime() float64 {
	return (bytesOf(j.x) + bytesOf(j.weight) + bytesOf(j.out)) / bytesPerNs
}

// copyTime is that of a launch which reads and writes so many bytes.
func copyTime(bytes float64) float64 { return 1500 + 2*bytes/bytesPerNs }

func (j job) stripsTime(gpu *driver.Properties) float64 {
	t, lanes, slices := j.chooseStripTiling().filling(gpu)
	// A load costs about as much as four FMAs, and narrow ones are as dear as any.
	width, patch := float64(t.groups*t.outputs), float64((t.length-1)*min(t.stripStride, t.taps)+t.taps)
	loads := (patch/float64(t.channels*t.taps) + 1) / (float64(t.length) * width)
	rate := 20e3 / (1 + 4*loads) / float64(max(j.x.Type.Size()/4, 1))
	busy := min(float64(t.items()*lanes*slices)/float64(256*gpu.SMs), 1)
	time := max(float64(j.out.Count())*float64(j.terms())/rate/busy, j.memoryTime())
	if t.packsWeights() {
		time += copyTime(bytesOf(j.weight))
	}
	return time
}

func (j job) productTime(gpu *driver.Properties, onTensorCores bool) float64 {
	how := j.chooseRoute(gpu, onTensorCores, func(_ string, wanted bool) bool { return wanted })
	channels, size := j.alignedChannels(onTensorCores), j.x.Type.Size()
	// Multiply-adds in a nanosecond, the tile's least columns, and its depth.
	rate, tileN, tileK := 18e3/float64(max(size/4, 1)), int64(64), int64(16)
	switch {
	case !onTensorCores:
	case size > 2:
		rate, tileN, tileK = 22e3*float64(1+ops.Bit(how == byTMA)), 32<<ops.Bit(how == byTMA), 128/size
	case how == withHalo:
		rate, tileN = 70e3, 8
	case how == gathered || gpu.Arch != 90:
		rate, tileK = 70e3, 64
	default:
		rate, tileK = 200e3, 64
	}
	if how == byTMA {
		channels = ops.RoundUp(channels, j.tmaChannels())
	}
	products := float64(j.groups*ops.RoundUp(j.pixels(), 16)) * float64(ops.RoundUp(j.outputs(), tileN)) * float64(ops.RoundUp(channels*j.taps(), tileK))
	if how == gathered || how == byTMA { // tiles that are too few leave SMs idle
		blocks := j.groups * ops.CeilDiv(j.pixels(), 64) * ops.CeilDiv(j.outputs(), tileN) * (1 + 7*ops.Bit(how == byTMA && size == 2))
		rate *= min(float64(blocks)/float64(gpu.SMs), 1)
	}
	time := max(products/rate, j.memoryTime())
	if how == byImage {
		return time
	}
	if how == unfolded {
		return time + copyTime(bytesOf(j.x)) + 2*copyTime(float64(j.groups*j.pixels()*j.terms()*size))
	}
	growth := float64(j.alignedChannels(onTensorCores)) / float64(j.weight.Shape[channelAxis])
	var operands float64
	for i, v := range []ops.View{j.x, j.weight, j.out} {
		switch inPlace := tensor.Dense(v.Type, v.Shape, channelsLast).SameElements(v.Layout); {
		case i < 2 && (growth > 1 || !inPlace):
			operands += growth * bytesOf(v)
		case !inPlace && how != withHalo:
			time += copyTime(bytesOf(v))
		}
	}
	if growth > 1 && !j.worthPacking(int64(operands), true) { // they are cleared first
		operands += operands / growth
	}
	return time + copyTime(operands)*float64(ops.Bit(operands > 0))
}
