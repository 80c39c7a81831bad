// Package experts holds the mixture of experts, and the grouped linear layer that it is made of.
//
// Offsets and experts' numbers live on the device. An invalid one is an error on the CPU, where nothing is then written, and
// gives NaN on a GPU.
package experts

import (
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

const (
	family = "experts"

	maxSide = 1 << 30 // kernels count rows and columns in 32 bits
)

// The variants.
const (
	tiled ops.Variant = "tiled"
	mma   ops.Variant = "mma"
	wgmma ops.Variant = "wgmma"
)

var (
	variants = []ops.Variant{tiled, mma, wgmma}
	indices  = tensor.Types{tensor.Int32, tensor.Int64}
	input    = ops.Param{Name: "x", Types: tensor.Floats, Apart: true}
)

// layerParams are a weight, its order and format if it is quantised, and its bias.
func layerParams(weight, bias string) []ops.Param {
	return []ops.Param{
		{Name: weight, Like: "x", Types: tensor.Types{tensor.Uint8}, Apart: true},
		{Name: weight + "_order", Types: tensor.Types{tensor.Int32}, Optional: true, Apart: true},
		{Name: weight + "_format", Role: ops.Word, Optional: true},
		{Name: bias, Like: "x", Optional: true, Apart: true},
	}
}

// layer is one linear layer of each expert. An argument that it lacks is None.
type layer struct {
	weight, order, format, bias ops.Arg
	experts, n, k               int64
}

// readLayer checks the arguments of [layerParams], which begin both slices.
func readLayer(x ops.View, params []ops.Param, args []ops.Arg) (l layer, err error) {
	l = layer{weight: args[0], order: args[1], format: args[2], bias: args[3]}
	name, shape := params[0].Name, l.weight.Shape
	if packed := l.weight.Type == tensor.Uint8; packed != l.isQuantized() || (!packed && l.order.Present()) {
		return l, fault.New(fault.Type, "x is %v and %s is %v, but that must be alike or a QuantizedWeight", x.Type, name, l.weight.Type)
	}
	if l.isQuantized() {
		if shape, err = quantized.ShapeOf(l.weight, l.order, l.format); err != nil {
			return l, err
		}
	}
	if len(shape) != 3 || slices.Max(shape) > maxSide {
		return l, fault.New(fault.Value, "%s has shape %v, but must be (experts, outputs, inputs), each at most 2^30", name, shape)
	}
	if l.experts, l.n, l.k = shape[0], shape[1], shape[2]; l.bias.Present() && !slices.Equal(l.bias.Shape, shape[:2]) {
		return l, fault.New(fault.Value, "%s has shape %v, but must have shape %v, as %s has shape %v", params[3].Name, l.bias.Shape, shape[:2], name, shape)
	}
	return l, nil
}

func (l layer) shape() tensor.Shape { return tensor.Shape{l.experts, l.n, l.k} }
func (l layer) isQuantized() bool   { return l.format.Kind != ops.None }

func (l layer) stack() quantized.Stack { return quantized.NewStack(l.weight, l.order, l.format) }

// bytesOf returns the most that so many rows can read of it.
func (l layer) bytesOf(rows int64) int64 {
	return (l.weight.Bytes() + l.bias.Bytes()*ops.Bit(l.bias.Present())) / max(l.experts, 1) * min(l.experts, rows)
}

// sampleLayer returns a layer's arguments. It is dense if bits is zero.
func sampleLayer(t tensor.DType, experts, n, k, bits int64) []ops.Arg {
	if bits == 0 {
		return []ops.Arg{samples.Array(t, experts, n, k), samples.None, samples.None, samples.None}
	}
	q, format := quantized.SampleWeight(t, n, k, bits, 128)
	return []ops.Arg{samples.Array(q.Type, experts, q.Shape[0], q.Shape[1]), samples.None, format, samples.None}
}

// slice returns a view's elements from first on along an axis, so many of them.
func slice(v ops.View, axis int, first, count int64) ops.View {
	v = v.With(v.Clone()).Moved(first * v.Strides[axis])
	v.Shape[axis] = count
	return v
}

// at returns a view's element along its first axis.
func at(v ops.View, index int64) ops.View { return v.With(v.Without(0)).Moved(index * v.Strides[0]) }

// transposed exchanges a view's last two axes.
func transposed(v ops.View) ops.View {
	v.Layout = v.Clone()
	slices.Reverse(v.Shape[v.Rank()-2:])
	slices.Reverse(v.Strides[v.Rank()-2:])
	return v
}
