// Package fp8 holds quantising to FP8, alone or after a norm or a gate, and the products of FP8 operands.
//
// An FP8 array comes with float32 scales, one for each block of its last two axes. A side of a block is 1, 128 or the whole
// axis, and a value is its code times its block's scale.
package fp8

import (
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

const (
	family = "fp8"

	blockSide = 128 // which is also the k-tile of every product
	wholeAxis = 0
)

// resultTypes are those of products.
var resultTypes = tensor.Types{tensor.Float16, tensor.BFloat16, tensor.Float32}

// folded returns a view with three axes, or two, of which the first stands for all those before the others, and whether its
// strides allow that.
func folded(v ops.View, rank int) (_ ops.View, ok bool) {
	for v.Rank() < rank {
		v = v.WithAxis(0)
	}
	for v.Rank() > rank {
		if min(v.Shape[0], v.Shape[1]) > 1 && v.Strides[0] != v.Shape[1]*v.Strides[1] {
			return v, false
		}
		joined := v.Without(0)
		if v.Shape[1] == 1 {
			joined.Strides[0] = v.Strides[0]
		}
		joined.Shape[0] *= v.Shape[0]
		v = v.With(joined)
	}
	return v, true
}

// workspace is where a job gets temporaries and calls other operations: in a GPU's plan, or at once on the CPU.
type workspace interface {
	temporary(t tensor.DType, shape tensor.Shape) ops.View
	call(op *ops.Op, out []ops.View, args ...ops.Arg)
}

// onGPU leaves any error to the Builder.
type onGPU struct{ *ops.Builder }

func (b onGPU) temporary(t tensor.DType, shape tensor.Shape) ops.View {
	return b.Scratch(tensor.Dense(t, shape, nil))
}

func (b onGPU) call(op *ops.Op, out []ops.View, args ...ops.Arg) { _, _ = b.Call(op, out, args...) }

// onCPU keeps the first error, and does nothing after it.
type onCPU struct {
	ops.Memory
	err error
}

func (c *onCPU) temporary(t tensor.DType, shape tensor.Shape) ops.View {
	v := ops.View{Layout: tensor.Dense(t, shape, nil), Buffer: len(c.Buffers)}
	c.Buffers = append(slices.Clip(c.Buffers), unsafe.Pointer(&cpu.Make[uint64](c.Scope, v.Bytes()/8+1)[0]))
	return v
}

func (c *onCPU) call(op *ops.Op, out []ops.View, args ...ops.Arg) {
	if c.err == nil && out[0].Count() > 0 {
		c.err = op.CPU(args, out)(c.Memory)
	}
}

// arranger gives a job's arrays the axes that its loops have, through dense temporaries where their strides do not allow that.
type arranger struct {
	workspace
	denseRows bool          // whether the last axis must be contiguous too
	pending   [][2]ops.View // results, and the temporaries that stand for them
}

func (a *arranger) suits(v ops.View, rank int) bool {
	f, ok := folded(v, rank)
	return ok && (!a.denseRows || ops.InVectors(f, 1))
}

func (a *arranger) copy(to, from ops.View) {
	a.call(elementwise.Astype, []ops.View{to}, from.AsArg(), ops.Arg{Kind: ops.Text, Text: to.Type.String()})
}

// input returns an array that is read, [folded]. One that is absent stays so.
func (a *arranger) input(v ops.View, rank int) ops.View {
	if v.Present() && !a.suits(v, rank) {
		dense := a.temporary(v.Type, v.Shape)
		a.copy(dense, v)
		v = dense
	}
	v, _ = folded(v, rank)
	return v
}

// output is [arranger.input] for an array that is written. It is complete after [arranger.finish].
func (a *arranger) output(v ops.View, rank int) ops.View {
	if v.Present() && !a.suits(v, rank) {
		dense := a.temporary(v.Type, v.Shape)
		a.pending, v = append(a.pending, [2]ops.View{v, dense}), dense
	}
	v, _ = folded(v, rank)
	return v
}

func (a *arranger) finish() {
	for _, pair := range a.pending {
		a.copy(pair[0], pair[1])
	}
}
