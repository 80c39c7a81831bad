package quantized

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans the kernels of kernels/quantized/pipeline.cuh.

// pipelined is the shape of one.
type pipelined struct {
	variant                ops.Variant
	design                 string
	config                 ops.Config
	tokens, steps, kSlices int64
	stages                 int64   // that it would like
	stepNs                 float64 // that a step keeps an SM busy
	sums                   bool    // it cannot finish the job
}

func (j job) planMma(b *ops.Builder) error {
	tokens, steps, kSlices := b.Knob("tokens", min(max(ops.PowerOfTwo(j.m()), 16), 64), 16, 128), int64(2), int64(1)
	if tokens <= 32 {
		steps, kSlices = j.w.maxSteps(), 2
	}
	if 2*j.w.stageBytes(1, tokens, steps) >= b.GPU.SharedPerBlock {
		steps = 2
	}
	return j.planPipelined(b, pipelined{
		variant: mma, design: "QuantizedMma", config: ops.Config{"KSlices": kSlices, "RaggedK": j.w.k%(steps*stepColumns) != 0},
		tokens: tokens, steps: steps, kSlices: kSlices, stages: 3 + ops.Bit(tokens == 16),
		stepNs: float64(100 + 100*ops.Bit(j.w.floating) + 2*tokens), sums: j.needsSums(),
	})
}

// inFloat64OnTensorCores reports whether kernels/quantized/full_precision.cuh should multiply there.
func (j job) inFloat64OnTensorCores(gpu *driver.Properties) bool {
	return j.m() > 4 && (ops.WideningPays(gpu) || (j.out.Type == tensor.Float64 && ops.IsDataCentre(gpu)))
}

func (j job) planFullPrecision(b *ops.Builder) error {
	factor := j.factor()
	j = j.withInput(b, j.out.Type.Compute(), true)
	size := j.x.Type.Size()
	p := pipelined{variant: fullPrecision, design: "QuantizedFullPrecision", steps: 2, kSlices: 1}
	onTensorCores := b.GPU.Arch >= 80 && b.Switch("tensor_cores", j.inFloat64OnTensorCores(b.GPU))
	if onTensorCores {
		// Tiles are small until they are enough to fill the GPU, and while they would be mostly empty.
		tokens := int64(8)
		for tokens < j.m() && tokens*size < 256 && (tokens < 32 || j.tiles(2*tokens, 1).Count() >= b.GPU.SMs) {
			tokens *= 2
		}
		p.tokens = b.Knob("tokens", tokens, 8, 64)
		p.steps, p.stages, p.stepNs = 1+ops.Bit(p.tokens*size <= 64), 3, float64(max(200+10*p.tokens, 20*p.tokens))
	} else {
		p.tokens = b.Knob("tokens", min(ops.PowerOfTwo(j.m()), 16), 1, 32)
		p.stages, p.stepNs = 3+ops.Bit(p.tokens <= 4), float64((130+36*p.tokens)*size/4)
	}
	p.config = ops.Config{"Factor": factor, "RaggedK": j.w.k%stepColumns != 0, "OnTensorCores": onTensorCores}
	return j.planPipelined(b, p)
}

func (j job) planPipelined(b *ops.Builder, p pipelined) error {
	stageBytes := j.w.stageBytes(1, p.tokens*j.x.Type.Size()/2, p.steps)
	stages := int64(2) // without cp.async
	if b.GPU.Arch >= 80 {
		stages = b.Knob("stages", min(p.stages, (b.GPU.SharedPerBlock-1024)/stageBytes), 1, 8)
	}
	tiles := j.tiles(p.tokens, 1)
	g := ops.Grid(tiles.Count(), 1, 128*p.kSlices)
	if g.Shared = stages*stageBytes + 1024; stages < 2 || g.Shared > b.GPU.SharedPerBlock {
		return b.Refuse("needs 2 or more stages that fit shared memory, but has %d", stages)
	}
	splits := j.chooseSplitK(b, tiles.Count(), p.steps, p.stepNs)
	g.Grid[1] = splits
	return j.throughSums(b, splits, p.sums, func(j job) error {
		kernel := j.kernel(p.variant, p.design, p.config.With(ops.Config{
			"GroupSize": j.w.stagedGroup(p.steps), "Tokens": p.tokens, "Steps": p.steps, "Stages": stages, "Sums": j.leavesSums(),
			"PromotionInterval": j.promotionInterval(b, p.steps/p.kSlices, p.kSlices*splits),
		}))
		kernel.NoPDL = p.stepNs*float64(j.w.k/stepColumns/splits) > 1800 // or such long blocks would crowd onto some SMs
		b.Launch(kernel, g, j.params(tiles))
		return nil
	})
}
