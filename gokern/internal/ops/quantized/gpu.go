package quantized

import (
	"cmp"
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// maxSide bounds each dimension in all but the reference kernel, which alone counts in 64 bits.
const maxSide = 1 << 30

func (j job) planGPU(b *ops.Builder) error {
	variant := b.Variant
	if variant == ops.Default {
		variant = j.fastest(b.GPU)
	}
	if why := j.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	switch variant {
	case wgmma:
		j = j.withInput(b, j.factor(), false)
		return j.throughSums(b, 1, j.needsSums(), func(j job) error { return j.planWgmma(b) })
	case mma:
		return j.withInput(b, j.factor(), false).planMma(b)
	case fullPrecision:
		return j.planFullPrecision(b)
	case dequantized:
		j.planDequantized(b)
	default:
		j.planReference(b)
	}
	return nil
}

func (j job) fastest(gpu *driver.Properties) ops.Variant {
	// Dequantising costs as much as the dense product gains on so many rows.
	mostRows := int64(48)
	switch {
	case j.out.Type.Size() == 2 && gpu.Arch >= 80:
		mostRows = 16
	case j.inFloat64OnTensorCores(gpu):
		mostRows = min(max(j.w.n*j.w.k>>13, 64), 1536/j.out.Type.Size()) // a small weight is dequantised in little more than a launch
	case j.out.Type == tensor.Float64:
		mostRows = 16
	}
	const launch = 1 << 17 // the multiply-adds for which an SM takes as long
	order := []ops.Variant{wgmma, mma, fullPrecision, dequantized}
	if j.out.Count() > mostRows*j.w.n && j.out.Count() > launch*gpu.SMs/max(j.w.k, stepColumns) {
		order[2], order[3] = dequantized, fullPrecision
	}
	for _, variant := range order {
		if j.refusal(gpu, variant) == "" {
			return variant
		}
	}
	return reference
}

// factor returns the type to which the weight's values are rounded.
func (j job) factor() tensor.DType {
	if j.x.Type.IsFloat() {
		return j.x.Type
	}
	return j.w.dtype
}

// refusal returns why a variant cannot serve the call, if it cannot.
func (j job) refusal(gpu *driver.Properties, variant ops.Variant) string {
	w := j.w
	switch {
	case variant == reference:
		return ""
	case variant == wgmma && gpu.Arch != 90:
		return fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case w.k == 0 || max(j.m(), w.n, w.k) > maxSide:
		return fmt.Sprintf("needs each dimension to be from 1 to %d", maxSide)
	case variant == dequantized:
		return j.dequantizedRefusal()
	case w.groups() > 1 && w.group%16 != 0:
		return fmt.Sprintf("needs groups of a multiple of 16 or a whole row, but they are of %d", w.group)
	case variant == fullPrecision:
		return ""
	case w.product() == tensor.Float64 || j.out.Type == tensor.Float64:
		return "does not take float64"
	case j.factor().Size() != 2:
		return fmt.Sprintf("needs x, or the weight beside an int8 x, to have a 16-bit type, but it is %v", j.factor())
	case gpu.Arch < 80 && j.factor() != tensor.Float16:
		return fmt.Sprintf("needs sm_80 or later for %v, but this GPU is sm_%d", j.factor(), gpu.Arch)
	case present(j.xScales) && columns(j.xScales) > 1:
		return "needs x_scales to be for whole rows"
	case w.zeros == wideZeros:
		return "needs zero points within the codes' range"
	}
	return ""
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
	out := j.out.Type
	if j.leavesSums() {
		out = j.x.Type
	}
	paired := (variant == mma || variant == wgmma) && j.pairedOutputs()
	return ops.Kernel{
		Name:   fmt.Sprintf("quantized_linear_%s_%s_%s", variant, j.w.name(), j.x.Type.Short()),
		Header: fmt.Sprintf("quantized/%s.cuh", variant), Design: design,
		Config: config.With(j.w.config()).With(ops.Config{
			"X": j.x.Type, "Out": out, "PairedOutputs": paired, "BatchRank": j.batchLoops().KernelRank(),
			"Activation": matmul.ActivationFormula(j.activation, j.out.Type), "HasResidual": present(j.residual),
		}),
	}
}

// tiles returns the scheduler for tiles of so many tokens and slabs.
func (j job) tiles(tokens, slabs int64) ops.TileScheduler {
	return ops.NewTileScheduler(j.out.Shape, tokens, slabs*slabRows, max(2048/tokens, 1))
}

// params returns a QuantizedJob, or a QuantizedSumsJob.
func (j job) params(tiles ops.TileScheduler) *ops.Params {
	p := new(ops.Params)
	if present(j.residual) {
		p.Matrix("residual", j.residual)
	}
	p.Struct("w", j.w.params()).Matrix("out", j.out).Matrix("x", j.x).Matrix("bias", j.orOut(j.bias)).
		Int("m", j.m()).Bool("biased", present(j.bias)).Walk("batch", j.batchLoops()).TileScheduler("scheduler", tiles)
	if j.leavesSums() {
		p.Int("split_stride", j.splitStride)
	}
	return p
}

func (j job) planReference(b *ops.Builder) {
	scales, tiles := j.orOut(j.xScales), j.tiles(64, 1)
	g := ops.Grid(tiles.Count(), 1, 256)
	g.Shared = (64 + 32) * 68 * j.out.Type.Compute().Size()
	b.Launch(j.kernel(reference, "QuantizedReference", ops.Config{"Factor": j.factor(), "XScale": scales.Type}), g,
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

// These are to float32 what [ops.MaxChain] is to 16 bits. On the CUDA cores, four lanes share the terms.
const tensorCoresChain, cudaCoresChain = 256, 2048

// promotionInterval returns the stages between promotions, for an accumulator that takes so many steps of each and one of so
// many parts of k.
func (j job) promotionInterval(b *ops.Builder, steps, parts int64) int64 {
	chain := min(ops.MaxChain(j.x.Type), ops.MaxChain(cmp.Or(j.result, j.x.Type)))
	if j.x.Type.Size() > 2 {
		chain = cudaCoresChain
	} else if j.result == tensor.Float32 {
		chain = tensorCoresChain
	}
	return b.PromotionInterval(ops.CeilDiv(j.w.k, parts), steps*stepColumns, chain)
}

// stageBytes returns the size of a QuantizedStage.
func (f format) stageBytes(slabs, tokens, steps int64) int64 {
	records := f.stagedRecords(steps)
	return ops.RoundUp(steps*tokens*2*stepColumns+slabs*(steps*f.stepBytes()+records*f.recordBytes()), 1024)
}
