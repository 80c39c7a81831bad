package quantized

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// maxSide bounds each dimension on the tensor cores, which count in 32 bits.
const maxSide = 1 << 30

func (j job) planGPU(b *ops.Builder) error {
	variant := b.Variant
	if variant == ops.Default {
		variant = j.fastest(b.GPU)
	}
	if variant == reference {
		j.planReference(b)
		return nil
	}
	if why := j.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	if present(j.w.order) {
		j.x = j.gathered(b)
	}
	if j.x = b.Aligned("quantized_linear", j.x); variant == mma {
		return j.planMma(b)
	}
	return j.planWgmma(b)
}

func (j job) fastest(gpu *driver.Properties) ops.Variant {
	for _, variant := range []ops.Variant{wgmma, mma} {
		if j.refusal(gpu, variant) == "" {
			return variant
		}
	}
	return reference
}

// refusal returns why mma or wgmma cannot serve the call, if it cannot.
func (j job) refusal(gpu *driver.Properties, variant ops.Variant) string {
	w := j.w
	switch {
	case variant == wgmma && gpu.Arch != 90:
		return fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case gpu.Arch < 80:
		return fmt.Sprintf("needs sm_80 or later, but this GPU is sm_%d", gpu.Arch)
	case j.x.Type.Size() != 2:
		return fmt.Sprintf("needs x to have a 16-bit type, but it is %v", j.x.Type)
	case present(j.xScales):
		return "does not take x_scales"
	case w.k == 0 || max(j.m(), w.n, w.k) > maxSide:
		return fmt.Sprintf("needs each dimension to be from 1 to %d", maxSide)
	case w.groups() > 1 && w.group%16 != 0:
		return fmt.Sprintf("needs groups of a multiple of 16 or a whole row, but they are of %d", w.group)
	case w.zeros == wideZeros:
		return "needs zero points within the codes' range"
	case w.product() == tensor.Float64:
		return "does not take float64 weights or scales"
	}
	return ""
}

// gathered returns a copy of x with its columns in the weight's stored order.
func (j job) gathered(b *ops.Builder) ops.View {
	to := b.AlignedScratch(j.x)
	padded, from, inner := to.With(to.Clone()), j.x.With(j.x.Clone()), to.Rank()-1
	padded.Shape[inner] = ops.RoundUp(j.w.k, ops.Alignment/to.Type.Size())
	from.Shape = padded.Shape
	loops := ops.NewLoops(inner, padded, from)
	loops.Walk = loops.WithInnermost(loops.Kept)
	b.Launch(ops.Kernel{
		Name: "quantized_linear_gather_" + to.Type.Short(), Header: "quantized/gather.cuh", Design: "QuantizedGather",
		Config: ops.Config{"Element": to.Type, "Rank": loops.KernelRank(), "Index": ops.Index(loops.Iterations())},
	}, ops.Grid(loops.Iterations(), 256, 256),
		new(ops.Params).Address("to", to).Address("from", j.x).Struct("order", j.w.columnOrder()).Int("columns", j.w.k).Walk("walk", loops))
	return to
}

// orOut returns the view, or out to stand in for one that the call lacks.
func (j job) orOut(v ops.View) ops.View { return v.Or(j.out) }

func (j job) batchLoops() ops.Loops {
	views := []ops.View{j.out, j.x, j.bias, j.w.packed, j.xScales}
	if present(j.residual) {
		views = append(views, j.residual)
	}
	for i, v := range views {
		views[i] = ops.BatchOf(j.orOut(v))
	}
	return ops.NewLoops(-1, views...)
}

// pairedOutputs reports whether the epilogue can write pairs, read pairs of the residual, and read one bias for all tokens.
func (j job) pairedOutputs() bool {
	return j.w.n%2 == 0 && ops.InVectors(j.out, 2) && ops.InVectors(j.orOut(j.residual), 2) &&
		(!present(j.bias) || j.m() == 1 || j.bias.Strides[j.bias.Rank()-2] == 0)
}

func (j job) kernel(variant ops.Variant, design string, config ops.Config) ops.Kernel {
	return ops.Kernel{
		Name:   fmt.Sprintf("quantized_linear_%s_%s_%s", variant, j.w.name(), j.x.Type.Short()),
		Header: fmt.Sprintf("quantized/%s.cuh", variant), Design: design,
		Config: config.With(j.w.config()).With(ops.Config{
			"X": j.x.Type, "Out": j.out.Type, "PairedOutputs": variant != reference && j.pairedOutputs(), "BatchRank": j.batchLoops().KernelRank(),
			"Activation": matmul.ActivationFormula(j.activation, j.out.Type), "HasResidual": present(j.residual),
		}),
	}
}

// tiles returns the scheduler for tiles of so many tokens and slabs.
func (j job) tiles(tokens, slabs int64) ops.TileScheduler {
	return ops.NewTileScheduler(j.out.Shape, tokens, slabs*slabRows, max(2048/tokens, 1))
}

// params returns a QuantizedJob.
func (j job) params(tiles ops.TileScheduler) *ops.Params {
	p := new(ops.Params)
	if present(j.residual) {
		p.Matrix("residual", j.residual)
	}
	return p.Struct("w", j.w.params()).Matrix("out", j.out).Matrix("x", j.x).Matrix("bias", j.orOut(j.bias)).
		Int("m", j.m()).Bool("biased", present(j.bias)).Walk("batch", j.batchLoops()).TileScheduler("scheduler", tiles)
}

func (j job) planReference(b *ops.Builder) {
	factor, scales, tiles := j.x.Type, j.orOut(j.xScales), j.tiles(64, 1)
	if !factor.IsFloat() {
		factor = j.w.dtype
	}
	g := ops.Grid(tiles.Count(), 1, 256)
	g.Shared = (64 + 32) * 68 * j.out.Type.Compute().Size()
	b.Launch(j.kernel(reference, "QuantizedReference", ops.Config{"Factor": factor, "XScale": scales.Type}), g,
		new(ops.Params).Struct("job", j.params(tiles)).Struct("order", j.w.columnOrder()).Matrix("x_scales", scales).Bool("scaled", present(j.xScales)).
			Divisor("x_rows", max(j.xRows, 1)).Divisor("x_group", max(j.xGroup, 1)))
}

// maxSteps returns the steps that a stage may have. With two, no multiple of 128 straddles stages.
func (f format) maxSteps() int64 {
	return 4 - 2*ops.Bit(f.groups() > 1 && f.group > 128 && f.group%256 != 0)
}

// stagedGroup returns a QuantizedStage's GroupSize. All groups that are whole stages share a kernel.
func (f format) stagedGroup(steps int64) int64 {
	if f.groups() == 1 || f.group%(steps*stepColumns) == 0 {
		return steps * stepColumns
	}
	return f.group
}

// stagedRecords returns the most groups that a stage meets. Its steps are a power of two.
func (f format) stagedRecords(steps int64) int64 {
	group, columns := f.stagedGroup(steps), steps*stepColumns
	granule := min(group&-group, columns)
	return ops.CeilDiv(group-granule+columns, group)
}

// promotionInterval returns the stages between promotions, for an accumulator that takes so many steps of each and one of so
// many parts of k.
func (j job) promotionInterval(b *ops.Builder, steps, parts int64) int64 {
	return b.PromotionInterval(ops.CeilDiv(j.w.k, parts), steps*stepColumns, ops.MaxChain(j.x.Type))
}

// stageBytes returns the size of a QuantizedStage.
func (f format) stageBytes(slabs, tokens, steps int64) int64 {
	records := f.stagedRecords(steps)
	return ops.RoundUp(steps*tokens*2*stepColumns+slabs*(steps*f.stepBytes()+records*f.recordBytes()), 1024)
}

func (j job) planMma(b *ops.Builder) error {
	tokens, steps, kSlices := b.Knob("tokens", min(max(ops.PowerOfTwo(j.m()), 16), 64), 16, 128), int64(2), int64(1)
	if tokens <= 32 {
		steps, kSlices = j.w.maxSteps(), 2
	}
	stages, tiles := b.Knob("stages", min(3+ops.Bit(tokens == 16), (b.GPU.SharedPerBlock-1024)/j.w.stageBytes(1, tokens, steps)), 1, 8), j.tiles(tokens, 1)
	g := ops.Grid(tiles.Count(), 1, 128*kSlices)
	if g.Shared = stages*j.w.stageBytes(1, tokens, steps) + 1024; stages < 2 || g.Shared > b.GPU.SharedPerBlock {
		return b.Refuse("needs 2 or more stages that fit shared memory, but has %d", stages)
	}
	b.Launch(j.kernel(mma, "QuantizedMma", ops.Config{
		"GroupSize": j.w.stagedGroup(steps), "Tokens": tokens, "Steps": steps, "Stages": stages, "KSlices": kSlices,
		"PromotionInterval": j.promotionInterval(b, steps/kSlices, kSlices),
	}), g, j.params(tiles))
	return nil
}
