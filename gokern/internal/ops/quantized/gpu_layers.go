package quantized

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
)

// This file plans kernels/quantized/layers.cuh, whose tiling is chosen as for one weight with all the layers' slabs.

// Product is a [matmul.Product] whose weights are packed, in these formats, and have no order.
type Product struct {
	matmul.Product
	Formats []ops.Arg
}

func (p Product) weight(layer int) weight {
	return weight{format: must(parseFormat(p.Formats[layer])), packed: p.Layers[layer].Weight}
}

func (p Product) job() job {
	w := p.weight(0)
	w.n = 0
	for _, l := range p.Layers {
		w.n += ops.RoundUp(l.Outputs, slabRows)
	}
	return job{w: w, out: p.Joined(w.n), x: p.X, activation: p.Activation, joined: p.Product}
}

// Refusal returns why the weights cannot be multiplied in one launch, if they cannot.
func (p Product) Refusal(gpu *driver.Properties) string {
	j := p.job()
	for i := range p.Layers {
		w := p.weight(i)
		if w.checkAligned() != nil || (w.slabs() > 1 && w.packed.Strides[0] != w.slabBytes()) {
			return "needs packed weights that are contiguous and aligned to 16 bytes"
		}
		if w.n = j.w.n; w.format != j.w.format {
			return "needs weights that are quantised alike"
		}
	}
	return j.refusal(gpu, wgmma)
}

// Plan adds that launch.
func (p Product) Plan(b *ops.Builder) error {
	j := p.job()
	j.x, j.w.packed.Layout = b.Aligned(p.Name, j.x), j.w.packedLayout(nil)
	return j.planWgmma(b)
}

// addLayers turns the kernel and the QuantizedJob for one weight into those for the layers.
func (j job) addLayers(kernel *ops.Kernel, params *ops.Params) {
	p := j.joined
	kernel.Name = fmt.Sprintf("%s_%s_%s_%s", p.Name, wgmma, j.w.name(), j.x.Type.Short())
	kernel.Header, kernel.Design = "quantized/layers.cuh", "QuantizedLayersWgmma"
	kernel.Config.With(ops.Config{"Layers": len(p.Layers), "Gated": p.Gated})
	for _, l := range p.Layers {
		params.Address("weights", l.Weight)
	}
	var before int64
	for _, l := range p.Layers {
		params.Int("first_slab", before)
		before += ops.CeilDiv(l.Outputs, slabRows)
	}
	params.Struct("layers", p.Params())
}
