package quantized

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file readies x for the kernels that load it in vectors.

// withInput returns the job with an x that has a type and the weight's stored order, and is [ops.TMAAligned]. If scale is
// set, any x_scales are multiplied into it.
func (j job) withInput(b *ops.Builder, t tensor.DType, scale bool) job {
	scale = scale && present(j.xScales)
	unpadded := b.GPU.Arch < 80 && j.w.k*t.Size()%ops.Alignment != 0 // only cp.async can load part of a vector
	if present(j.w.order) || j.x.Type != t || scale || unpadded {
		j.x, j.w.order = j.gathered(b, t, scale), ops.View{}
	}
	if scale {
		j.xScales = ops.View{}
	}
	j.x = b.Aligned("quantized_linear", j.x)
	return j
}

// gathered returns such a copy of x.
func (j job) gathered(b *ops.Builder, t tensor.DType, scale bool) ops.View {
	like := j.x
	like.Type = t
	to, params, scales := b.AlignedScratch(like), new(ops.Params), j.x
	views := []ops.View{to.With(to.Clone()), j.x.With(j.x.Clone())}
	if scale {
		scales = j.xScales
		params.Address("scales", scales).Stride("scale_step", scales, scales.Rank()-1).Divisor("group", j.xGroup)
		spread, row := scales.WithAxis(scales.Rank()-1), scales.Rank()-1
		spread.Shape[row], spread.Strides[row+1] = j.xRows, 0
		views = []ops.View{inBands(to, j.xRows), inBands(j.x, j.xRows), spread}
	}
	inner := views[0].Rank() - 1
	for _, v := range views {
		v.Shape[inner] = ops.RoundUp(j.w.k, ops.Alignment/t.Size())
	}
	loops := ops.NewLoops(inner, views...)
	loops.Walk = loops.WithInnermost(loops.Kept)
	b.Launch(ops.Kernel{
		Name: "quantized_linear_gather_" + t.Short(), Header: "quantized/gather.cuh", Design: "QuantizedGather",
		Config: ops.Config{
			"Element": t, "From": j.x.Type, "Scaled": scale, "XScale": scales.Type, "Rank": loops.KernelRank(), "Index": ops.Index(loops.Iterations()),
		},
	}, ops.Grid(loops.Iterations(), 256, 256),
		params.Address("to", to).Address("from", j.x).Struct("order", j.w.columnOrder()).Int("columns", j.w.k).Walk("walk", loops))
	return to
}

// inBands returns a view with its rows as two axes, the second of so many.
func inBands(v ops.View, height int64) ops.View {
	row := v.Rank() - 2
	v = v.WithAxis(row)
	v.Shape[row], v.Shape[row+1], v.Strides[row] = v.Shape[row+1]/height, height, v.Strides[row+1]*height
	return v
}
