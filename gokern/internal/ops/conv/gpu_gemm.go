package conv

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// This file plans a convolution as a matrix product, whose kernels want channels last. Other arrays go through scratch.

// inGroups returns a view with its channels split by group: (n, groups, channels, h, w).
func inGroups(v ops.View, groups int64) ops.View {
	v = v.WithAxis(channelAxis)
	v.Shape[1], v.Shape[2] = groups, v.Shape[2]/groups
	v.Strides[1] = v.Shape[2] * v.Strides[2]
	return v
}

// asMatrices returns images as (groups, pixels, channels), and whether their strides allow that.
func asMatrices(v ops.View, groups int64) (ops.View, bool) {
	pixels := v.Shape[batchAxis] * v.Shape[heightAxis] * v.Shape[widthAxis]
	even, step := evenPixels(&v)
	channels, stride := v.Shape[channelAxis]/groups, v.Strides[channelAxis]
	return v.With(tensor.Layout{Type: v.Type, Shape: tensor.Shape{groups, pixels, channels}, Strides: []int64{channels * stride, step, stride}}), even == pixels
}

// route is how a product comes by its patches of x.
type route int

const (
	gathered  route = iota // by the threads that load a tile
	byTMA                  // in its im2col mode
	withHalo               // by kernels/conv/halo.cuh
	pointwise              // they are the pixels, with channels last
	byImage                // they are the pixels, and each image is a matrix where it lies
	unfolded               // they are written to scratch, for a plain product, which can split k
)

// mostUnfolded bounds the elements of the patches in scratch.
const mostUnfolded = 1 << 25

// terms returns the products in a result.
func (j job) terms() int64 { return j.weight.Count() / j.weight.Shape[0] }

// outputs returns a group's.
func (j job) outputs() int64 { return j.weight.Shape[0] / j.groups }

// tmaChannels returns how many channels TMA's im2col mode gathers at a time.
func (j job) tmaChannels() int64 { return 128 / j.x.Type.Size() }

// alignedChannels returns a group's channels, with the padding that tensor cores need.
func (j job) alignedChannels(onTensorCores bool) int64 {
	if !onTensorCores {
		return j.weight.Shape[channelAxis]
	}
	return ops.RoundUp(j.weight.Shape[channelAxis], ops.Alignment/j.x.Type.Size())
}

func (j job) im2col(images ops.View, channels int64) matmul.Im2col {
	return matmul.Im2col{
		Images: images, Groups: j.groups, Channels: channels, Precision: j.precision,
		Result: sides(j.out), Filter: sides(j.weight), Stride: j.stride, Padding: j.padding, Dilation: j.dilation,
	}
}

// chooseRoute asks its switch about each route that is possible, and says which is wanted.
func (j job) chooseRoute(gpu *driver.Properties, onTensorCores bool, choose func(name string, wanted bool) bool) route {
	channels, size, to := j.alignedChannels(onTensorCores), j.x.Type.Size(), sides(j.out)
	p := j.im2col(j.x, channels)
	narrow := false
	if onTensorCores && size == 2 && gpu.Arch >= 80 && j.pixels() >= 64 {
		_, narrow = j.chooseHaloTiling(gpu)
	}
	if j.taps() == 1 && j.stride == [2]int64{1, 1} && j.padding == [2]int64{} {
		_, whole := planeMatrices(j.x, j.groups)
		_, wholeOut := planeMatrices(j.out, j.groups)
		switch area := to[0] * to[1]; {
		case whole && wholeOut && choose("by_image", area >= 48 && (size > 2 || area%8 == 0)):
			return byImage
		case narrow && choose("halo", j.groups > 1 && channels <= 32):
			return withHalo
		}
		return pointwise
	}
	possible := onTensorCores && (size == 2 || j.precision == ops.TF32x3) && p.SuitsTMA(gpu) && (j.groups == 1 || channels%j.tmaChannels() == 0)
	suitsTMA := possible && channels >= j.tmaChannels()/2
	if narrow && choose("halo", !suitsTMA || channels <= 32) {
		return withHalo
	}
	fits := j.groups*j.pixels() <= mostUnfolded/j.terms() && max(j.padding[0], j.padding[1]) <= mostStripMove && j.paddedShape().Count() <= 2*mostUnfolded
	switch {
	case fits && choose("unfold", j.worthUnfolding(gpu, channels, suitsTMA)):
		return unfolded
	case possible && choose("tma", suitsTMA):
		return byTMA
	}
	return gathered
}

// worthUnfolding reports whether a matrix of patches repays its launches, given the channels that gathering would need.
func (j job) worthUnfolding(gpu *driver.Properties, channels int64, suitsTMA bool) bool {
	if channels >= 2*j.weight.Shape[channelAxis] && j.pixels()*j.taps() <= 2*j.x.Count()/j.x.Shape[channelAxis] {
		return true // it is no larger than a copy of x with its few channels padded
	}
	blocks, leastTerms := j.groups*ops.CeilDiv(j.pixels(), 64)*ops.CeilDiv(j.outputs(), 64), int64(1024)
	perTerm := 20.0 // nanoseconds, in a block that takes the whole sum
	switch {
	case j.x.Type.Size() == 2 && suitsTMA: // a cluster splits k
		blocks, leastTerms, perTerm = blocks*gpu.Cluster, 1<<14, 3/float64(gpu.Cluster)
	case j.x.Type.Size() == 2:
		leastTerms, perTerm = 4096, 6
	}
	// The patches are written and read, and gathered at about half of memory's speed.
	copying := 4 * float64(j.groups*j.pixels()*j.x.Type.Size()) / bytesPerNs
	return 2*blocks <= gpu.SMs && j.terms() >= leastTerms && copying < perTerm*(1-float64(blocks)/float64(gpu.SMs))
}

func (j job) planGemm(b *ops.Builder, onTensorCores bool) error {
	if !onTensorCores {
		j.precision = ops.Exact
	}
	how := gathered
	if b.Variant != registerTiled { // which names the kernel, whereas a plain product would choose its own
		how = j.chooseRoute(b.GPU, onTensorCores, b.Switch)
	}
	switch how {
	case withHalo:
		t, _ := j.chooseHaloTiling(b.GPU)
		channels := j.alignedChannels(true)
		j.x, j.weight = j.denseOperands(b, channels, channels, true)
		return j.planHalo(b, t)
	case byImage:
		return j.multiplyByImage(b)
	}
	result := j.out
	out, even := asMatrices(result, j.groups)
	if !even || (columns(out) > 1 && out.Strides[2] != out.Type.Size() && how != unfolded) {
		result = b.Scratch(tensor.Dense(result.Type, result.Shape, channelsLast))
		out, _ = asMatrices(result, j.groups)
	}
	err := j.multiply(b, out, onTensorCores, how)
	if result.Buffer != j.out.Buffer || result.Offset != j.out.Offset {
		elementwise.Copy(b, j.out, result)
	}
	return err
}

func columns(v ops.View) int64 { return v.Shape[v.Rank()-1] }

// biasLike returns the bias for a result that ends in (groups, pixels, outputs).
func (j job) biasLike(out ops.View) ops.View {
	if j.bias.Type == tensor.Invalid {
		return ops.View{Layout: tensor.Layout{}.BroadcastTo(out.Shape)}
	}
	step := j.bias.Strides[0]
	layout := tensor.Layout{Type: out.Type, Shape: tensor.Shape{j.groups, 1, columns(out)}, Strides: []int64{columns(out) * step, 0, step}}
	return j.bias.With(layout.BroadcastTo(out.Shape))
}

// filters returns weights whose filters are each dense as (groups, outputs, terms).
func (j job) filters(weight ops.View) ops.View {
	return weight.With(tensor.Dense(weight.Type, tensor.Shape{j.groups, j.outputs(), weight.Count() / weight.Shape[0]}, nil))
}

func (j job) multiply(b *ops.Builder, out ops.View, onTensorCores bool, how route) error {
	if how == unfolded {
		x, weight := j.unfold(b)
		return matmul.MultiplyAt(b, j.precision, j.name, x, out, j.filters(weight), j.biasLike(out))
	}
	aligned := onTensorCores && (how != pointwise || j.x.Type != tensor.Float64) // a plain product gathers that itself
	channels := j.alignedChannels(aligned)
	ofWeight := channels
	if how == byTMA {
		ofWeight = ops.RoundUp(channels, j.tmaChannels())
	}
	images, weight := j.denseOperands(b, channels, ofWeight, aligned)
	p, weight := j.im2col(images, ofWeight), j.filters(weight)
	if how == pointwise {
		x, _ := asMatrices(p.Images, j.groups)
		return matmul.MultiplyAt(b, j.precision, j.name, x, out, weight, j.biasLike(out))
	}
	return matmul.Convolve(b, j.name, p, out, weight, j.biasLike(out), onTensorCores, how == byTMA)
}

// planeMatrices returns images as (n, groups, pixels, channels), and whether each channel's pixels are several and contiguous.
func planeMatrices(v ops.View, groups int64) (ops.View, bool) {
	plane := v.Without(batchAxis).Without(0)
	contiguous := plane.Count() > 1 && tensor.Dense(v.Type, plane.Shape, nil).SameElements(plane)
	v = inGroups(v, groups)
	return v.With(tensor.Layout{
		Type: v.Type, Shape: tensor.Shape{v.Shape[0], groups, plane.Count(), v.Shape[2]},
		Strides: []int64{v.Strides[0], v.Strides[1], v.Type.Size(), v.Strides[2]},
	}), contiguous
}

func (j job) multiplyByImage(b *ops.Builder) error {
	x, _ := planeMatrices(j.x, j.groups)
	out, _ := planeMatrices(j.out, j.groups)
	weight := j.filters(j.denseWeight(b))
	weight.Layout = weight.BroadcastTo(slices.Concat(x.Shape[:1], weight.Shape))
	return matmul.MultiplyAt(b, j.precision, j.name, x, out, weight, j.biasLike(out))
}

// paddedShape returns that of x with the padding that the windows reach.
func (j job) paddedShape() tensor.Shape {
	shape := slices.Clone(j.x.Shape)
	for i, side := range sides(j.out) {
		shape[heightAxis+i] = max((side-1)*j.stride[i]+(sides(j.weight)[i]-1)*j.dilation[i]+1, shape[heightAxis+i]+j.padding[i])
	}
	return shape
}

// unfold returns the patches as (groups, pixels, terms), and dense weights. The terms are in the order that the weights have, since
// those are the larger.
func (j job) unfold(b *ops.Builder) (patches, weight ops.View) {
	order, terms := []int(nil), []int{4, 5, 6}
	if weight = j.weight; !rowMajor(weight) {
		order, terms, weight = channelsLast, []int{5, 6, 4}, j.denseWeight(b)
	}
	x := j.x
	if padded := tensor.Dense(x.Type, j.paddedShape(), order); padded.Count() > x.Count() {
		x = b.Zeroed(padded.Bytes()).With(padded)
		inside := x.Moved(j.padding[0]*x.Strides[heightAxis] + j.padding[1]*x.Strides[widthAxis])
		inside.Shape = j.x.Shape
		elementwise.Copy(b, inside, j.x)
	}
	channels, row, column := weight.Shape[channelAxis], byteStride(x, heightAxis), byteStride(x, widthAxis)
	windows := x.With(tensor.Layout{
		Type: x.Type, Shape: slices.Concat(tensor.Shape{j.groups, x.Shape[batchAxis]}, j.out.Shape[heightAxis:], weight.Shape[1:]),
		Strides: []int64{
			channels * x.Strides[channelAxis], x.Strides[batchAxis], j.stride[0] * row, j.stride[1] * column,
			x.Strides[channelAxis], j.dilation[0] * row, j.dilation[1] * column,
		},
	})
	// Each patch is aligned, or the product would copy them all again.
	pitch := ops.RoundUp(j.terms(), ops.Alignment/x.Type.Size())
	patches = b.Scratch(tensor.Dense(x.Type, tensor.Shape{j.groups, j.pixels(), pitch}, nil))
	patches.Shape[2] = j.terms()
	to := tensor.Dense(x.Type, windows.Shape, append([]int{0, 1, 2, 3}, terms...))
	for axis := range 4 {
		to.Strides[axis] = to.Strides[axis] / j.terms() * pitch
	}
	elementwise.Copy(b, patches.With(to), windows)
	return patches, weight
}
