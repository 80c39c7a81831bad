package matmul

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// cublas is NVIDIA's library, as a peer to measure against, and the default where gokern has nothing as fast.
const cublas ops.Variant = "cublas"

// leftToCuBLAS reports whether the default is cuBLAS, on a GPU that allows it: for products that its tensor cores limit. Sums so
// long that they would drift stay with gokern, and so do short ones, which a second kernel for the epilogue would slow down.
func (j job) leftToCuBLAS(gpu *driver.Properties) bool {
	if !gpu.CuBLAS || j.inFloat64() || j.tf32x3 || j.fastest(gpu) != mma {
		return false
	}
	return j.aligned() && j.k() <= ops.MaxChain(j.a.Type) && (j.k() >= 256 || !j.hasEpilogue()) &&
		max(batch(j.out).Count(), j.m(), j.n()) <= ops.MaxGemmLength
}

func (j job) hasEpilogue() bool { return j.hasBiasOrResidual() || j.activation != "" }

// planCuBLAS has cuBLAS write the result itself where it can. Otherwise the product goes to scratch unrounded, and an
// elementwise kernel finishes it.
func (j job) planCuBLAS(b *ops.Builder) error {
	if most := max(batch(j.out).Count(), j.m(), j.n(), j.k()); most > ops.MaxGemmLength {
		return b.Refuse("takes lengths and batches of at most %d, but one is %d", ops.MaxGemmLength, most)
	}
	if j.k() == 0 {
		j.finishProduct(b, ops.Constant(0))
		return nil
	}
	out, direct := blasMatrix(j.out)
	if direct && out.ColumnMajor {
		j = j.transposed()
		out, _ = blasMatrix(j.out)
	}
	direct = direct && !j.hasEpilogue()
	if !direct {
		out, _ = blasMatrix(b.Scratch(tensor.Dense(j.out.Type.Compute(), j.out.Shape, nil)))
	}
	b.Gemm(ops.Gemm{
		Batch: batch(j.out).Count(), M: j.m(), N: j.n(), K: j.k(), TF32: j.tf32, ByDefault: b.Variant == ops.Default,
		A: gemmOperand(b, j.a), B: gemmOperand(b, j.b), Out: out, Workspace: gemmWorkspace(b, j.out.Count()),
	})
	if !direct {
		j.finishProduct(b, out.AsArg())
	}
	return nil
}

// blasMatrix describes a view as BLAS would, if it can.
func blasMatrix(v ops.View) (ops.Matrix, bool) {
	size := v.Type.Size()
	stride, even := evenBatchStride(v)
	for i, turned := range []ops.View{v, transpose(v)} {
		leading := columns(turned)
		if rows(turned) > 1 {
			leading = rowStride(turned) / size
		}
		consecutive := columns(turned) == 1 || columnStride(turned) == size
		if even && stride >= 0 && consecutive && leading >= columns(turned) && leading <= ops.MaxGemmLength {
			return ops.Matrix{View: v, ColumnMajor: i == 1, Leading: leading, BatchStride: stride / size}, true
		}
	}
	return ops.Matrix{}, false
}

// evenBatchStride returns the bytes from each matrix to the next in row-major order, if that is one number.
func evenBatchStride(v ops.View) (stride int64, even bool) {
	count := int64(1)
	for axis, size := range slices.Backward(batch(v)) {
		if size > 1 && count == 1 {
			stride = v.Strides[axis]
		} else if size > 1 && v.Strides[axis] != stride*count {
			return 0, false
		}
		count *= size
	}
	return stride, true
}

// gemmOperand returns an operand where it lies, or else a dense copy.
func gemmOperand(b *ops.Builder, v ops.View) ops.Matrix {
	if m, ok := blasMatrix(v); ok {
		return m
	}
	source := v
	if stride, even := evenBatchStride(v); even && stride == 0 { // one copy serves the whole batch
		source.Shape, source.Strides = v.Shape[v.Rank()-2:], v.Strides[v.Rank()-2:]
	}
	dense := b.Scratch(tensor.Dense(v.Type, source.Shape, nil))
	elementwise.Map{Name: "cublas_copy", Formula: "Identity", Compute: v.Type.Compute()}.Plan(b, dense, source.AsArg())
	m, _ := blasMatrix(dense.With(dense.BroadcastTo(v.Shape)))
	return m
}

// gemmWorkspace is as large as NVIDIA recommends. A small result gets only enough for a sum split 64 ways.
func gemmWorkspace(b *ops.Builder, results int64) ops.View {
	const least, perResult = 1 << 20, 64 * 4
	most := int64(4 << 20)
	if b.GPU.Arch >= 90 {
		most = 32 << 20
	}
	return b.Scratch(tensor.Dense(tensor.Uint8, tensor.Shape{max(min(results, most/perResult)*perResult, least)}, nil))
}

const finishSource = `#include "common/activation.cuh"
struct Finish {
  template <class T> __device__ static T apply(%s) { return %s; }
};`

// finishProduct writes the result, given the product.
func (j job) finishProduct(b *ops.Builder, product ops.Arg) {
	in, params, formula := []ops.Arg{product}, "T product", "product"
	add := func(name string, v ops.View) {
		if present(v) {
			in, params, formula = append(in, v.AsArg()), params+", T "+name, formula+" + "+name
		}
	}
	add("bias", j.bias)
	if j.activation != "" {
		formula = fmt.Sprintf("gk::%s<gk::%s>::apply(%s)", activations[j.activation], j.out.Type.Short(), formula)
	}
	add("residual", j.residual)
	elementwise.Map{
		Name: "cublas_finish", Formula: "Finish", Prelude: fmt.Sprintf(finishSource, params, formula), Compute: j.out.Type.Compute(),
	}.Plan(b, j.out, in...)
}
