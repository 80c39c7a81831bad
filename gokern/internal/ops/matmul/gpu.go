package matmul

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

func (j job) plan(b *ops.Builder, variant ops.Variant) error {
	if j.m() > 1 && rowStride(j.out) == j.size() && (j.n() == 1 || !j.outInRows()) {
		j = j.transposed() // kernels store along rows
	}
	if variant == ops.Default {
		variant = j.fastest(b.GPU)
	}
	if why := j.refusal(b.GPU, variant); why != "" {
		return b.Refuse("%s", why)
	}
	switch {
	case variant == wgmma && j.tf32x3:
		j = j.withSmallerB()
		j.a = j.packedOperand(b, j.a)
	case variant == wgmma:
		j = j.withKMajorOperand(b).packed(b)
	case variant == mma && !j.inFloat64():
		j = j.packed(b)
	}
	splits := j.chooseSplitK(b.GPU, variant)
	j.blocking, splits = j.chooseBlocking(b.GPU, variant, splits)
	if splits = b.Knob("split_k", splits, 1, maxSplitK); splits > 1 && j.k() > splitGrain {
		return j.planSplitK(b, variant, splits)
	}
	return j.planWhole(b, variant)
}

// planWhole plans the product without a split of k, for operands that the variant can read where they lie.
func (j job) planWhole(b *ops.Builder, variant ops.Variant) error {
	switch variant {
	case naive, tiled:
		design := map[ops.Variant]string{naive: "MatmulNaive", tiled: "MatmulTiled"}[variant]
		j.launchTiles(b, j.kernel(variant, design, 1, nil), j.scheduler(16, 16, 8), 256, 0)
	case registerTiled:
		return j.planRegisterTiled(b)
	case fewRows:
		j.withFewRows().planFewRows(b)
	case small:
		j.planSmall(b)
	case mma:
		return j.planMma(b)
	case wgmma:
		if j.tf32x3 {
			return j.planTF32x3(b)
		}
		return j.planWgmma(b)
	}
	return nil
}

func (j job) fastest(gpu *driver.Properties) ops.Variant {
	few := min(j.m(), j.n()) <= maxFewRows
	worthCopies := !j.mustTranspose() || j.worthTransposing(gpu)
	if few {
		worthCopies = !j.mustTranspose() && j.aligned() // only if there are none
	}
	switch {
	case j.k() == 0:
		return naive
	case j.suitsSmall(gpu):
		return small
	case j.tf32x3 && !few:
		return j.fastestSplit(gpu)
	case j.refusal(gpu, wgmma) == "" && worthCopies && !j.tf32x3:
		return wgmma
	case few:
		return fewRows
	case j.exactFloat32() && (!ops.WideningPays(gpu) || j.k() < 32):
		return registerTiled
	case j.refusal(gpu, mma) == "" && (j.a.Type != tensor.Float64 || ops.IsDataCentre(gpu)):
		return mma
	}
	return registerTiled
}

// refusal returns why a variant cannot serve the call, if it cannot.
func (j job) refusal(gpu *driver.Properties, variant ops.Variant) string {
	switch {
	case variant == fewRows && min(j.m(), j.n()) > maxFewRows:
		return fmt.Sprintf("needs at most %d rows or columns in the result, but it has %d by %d", maxFewRows, min(j.m(), j.n()), max(j.m(), j.n()))
	case variant == small && j.patches().count > ops.MaxCoordinate:
		return fmt.Sprintf("needs %d threads for this input, and has at most %d", j.patches().count, ops.MaxCoordinate)
	case variant != mma && variant != wgmma:
	case variant == mma && gpu.Arch < 80 && j.a.Type != tensor.Float16:
		return fmt.Sprintf("needs sm_80 or later for any type but float16, but this GPU is sm_%d", gpu.Arch)
	case variant == wgmma && gpu.Arch != 90:
		return fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case variant == wgmma && j.inFloat64():
		return fmt.Sprintf(`needs a 16-bit type, or float32 with precision="tf32" or "tf32x3", but the type is %v`, j.out.Type)
	case j.k() == 0:
		return "needs an inner dimension of 1 or more"
	case variant == wgmma && max(j.m(), j.n(), j.k()) > ops.MaxCoordinate>>ops.Bit(j.tf32x3):
		return fmt.Sprintf("needs each dimension to be at most %d", ops.MaxCoordinate>>ops.Bit(j.tf32x3))
	}
	return ""
}

// size returns the bytes of an operand's element.
func (j job) size() int64 { return j.a.Type.Size() }

// outInRows reports whether the result's columns are consecutive.
func (j job) outInRows() bool { return columnStride(j.out) == j.out.Type.Size() }

// matrices returns the views in the kernels' order. out stands in for those that the call lacks.
func (j job) matrices() []ops.View {
	views := []ops.View{j.out, j.a, j.b, j.bias, j.residual}
	for i, v := range views {
		if !present(v) {
			views[i] = j.out
		}
	}
	return views
}

func (j job) batchLoops() ops.Loops {
	views := j.matrices()
	for i, v := range views {
		views[i] = ops.BatchOf(v)
	}
	return ops.NewLoops(-1, views...)
}

// hasVectorEpilogue reports whether the result, the bias and the residual can all be accessed in whole vectors.
func (j job) hasVectorEpilogue(vector int64) bool {
	return j.n()%vector == 0 && ops.InVectors(j.out, vector) && (!present(j.bias) || ops.InVectors(j.bias, vector)) &&
		(!present(j.residual) || ops.InVectors(j.residual, vector))
}

// addend is how the epilogue reads a bias or residual, as in kernels/matmul/job.cuh.
type addend string

const (
	absent     addend = "absent"
	byColumn   addend = "by_column"
	byElement  addend = "by_element"
	runningSum addend = "running_sum"
)

// config returns a MatmulJob's arguments, for a kernel that holds its accumulators in vectors of that length.
func (j job) config(vector int64) ops.Config {
	bias, residual := absent, absent
	if present(j.bias) && (rowStride(j.bias) == 0 || j.m() == 1) {
		bias = byColumn
	} else if present(j.bias) {
		bias = byElement
	}
	if present(j.residual) && j.residual.Type != j.a.Type {
		residual = runningSum
	} else if present(j.residual) {
		residual = byElement
	}
	return ops.Config{
		"Element": j.a.Type, "Out": j.out.Type, "Activation": ActivationFormula(j.activation, j.out.Type), "Bias": bias, "Residual": residual,
		"VectorEpilogue": vector > 1 && j.hasVectorEpilogue(vector), "BatchRank": j.batchLoops().KernelRank(), "IsIm2col": j.im2col != nil,
	}
}

func (j job) scheduler(tileM, tileN, groupM int64) ops.TileScheduler {
	return ops.NewTileScheduler(j.out.Shape, tileM, tileN, groupM)
}

// params returns a MatmulJob's Params.
func (j job) params() *ops.Params {
	first := new(ops.Params)
	for i, v := range j.matrices() {
		first.Matrix([]string{"out", "a", "b", "bias", "residual"}[i], v)
	}
	p := new(ops.Params).Struct("first", first).Int("m", j.m()).Int("n", j.n()).Int("k", j.k()).Walk("batch", j.batchLoops())
	if j.im2col != nil {
		p.Struct("im2col", j.im2col.params())
	}
	return p
}

func (j job) kernel(variant ops.Variant, design string, vector int64, config ops.Config) ops.Kernel {
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", j.name, variant, j.a.Type.Short()), Header: fmt.Sprintf("matmul/%s.cuh", variant),
		Design: design, Config: j.config(vector).With(config),
	}
}

// launchTiles launches a block for each tile, with a TiledParams, or a RaggedParams if the job has a last split.
func (j job) launchTiles(b *ops.Builder, k ops.Kernel, s ops.TileScheduler, threads, shared int64) {
	g := ops.Grid(s.Count(), 1, threads)
	g.Shared = shared
	p := new(ops.Params).Struct("job", j.params()).TileScheduler("scheduler", s)
	if j.lastK > 0 {
		p.Struct("last", j.lastSplit())
	}
	b.Launch(k, g, p)
}
