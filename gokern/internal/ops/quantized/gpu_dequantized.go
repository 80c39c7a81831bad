package quantized

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// This file plans a product as dense ones, each with a part of the weight that has been dequantised to scratch. With many
// rows, that costs little beside the product.

const (
	partElements = 1 << 24 // enough to fill a GPU, unless one slab has more
	mostParts    = 256
)

func (f format) slabsPerPart() int64 {
	return ops.CeilDiv(f.slabs(), ops.CeilDiv(f.slabs(), max(partElements/(slabRows*f.k), 1)))
}

// dequantizedRefusal returns why that cannot serve the call, if it cannot.
func (j job) dequantizedRefusal() string {
	matrices := ops.BatchOf(j.w.packed)
	for axis, size := range matrices.Shape {
		if size > 1 && matrices.Strides[axis] != 0 {
			return "does not take a batch of weights"
		}
	}
	switch {
	case present(j.xScales) && j.out.Type.Size() == 2:
		return "takes x_scales only for a float32 or float64 result"
	case j.w.slabs() > mostParts*j.w.slabsPerPart():
		return fmt.Sprintf("needs a weight of at most %d parts of %d elements", mostParts, partElements)
	}
	return ""
}

// planDequantized leaves any error to the Builder.
func (j job) planDequantized(b *ops.Builder) {
	if present(j.w.order) || present(j.xScales) || j.x.Type != j.out.Type {
		j = j.withInput(b, j.out.Type, true)
	}
	height, activation := b.Knob("part_slabs", j.w.slabsPerPart(), 1, maxSide)*slabRows, ops.Arg{}
	if j.activation != "" {
		activation = ops.Arg{Kind: ops.Text, Text: j.activation}
	}
	values := b.AlignedScratch(ops.View{Layout: tensor.Dense(j.out.Type, tensor.Shape{min(height, j.w.n), j.w.k}, nil)})
	for top := int64(0); top < j.w.n; top += height {
		part := j.w
		part.n = min(height, j.w.n-top)
		part.packed = part.packed.Moved(top / slabRows * part.packed.Strides[part.packed.Rank()-2])
		part.packed.Layout = tensor.Layout{
			Type: tensor.Uint8, Shape: tensor.Shape{part.slabs(), part.slabBytes()}, Strides: part.packed.Strides[part.packed.Rank()-2:],
		}
		values.Shape = tensor.Shape{part.n, part.k}
		part.planDequantize(b, values)
		outputs := func(v ops.View) ops.Arg {
			if !present(v) {
				return ops.Arg{}
			}
			v = v.Moved(top * columnStride(v))
			v.Shape = slices.Concat(v.Shape[:v.Rank()-1], tensor.Shape{part.n})
			return v.AsArg()
		}
		_, _ = b.Call(matmul.Linear, []ops.View{outputs(j.out).View},
			j.x.AsArg(), values.AsArg(), outputs(j.bias), activation, outputs(j.residual), ops.Arg{Kind: ops.Text, Text: "exact"})
	}
}
