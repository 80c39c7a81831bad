package ops

import "math"

// MaxGemmLength bounds a [Gemm]'s lengths and leading dimensions.
const MaxGemmLength = math.MaxInt32

// Gemm is a step that cuBLAS carries out: Out = A Bᵀ, for each of a batch.
//
// A is M by K, B is N by K, and Out is M by N and row-major. No length is zero. Out has the operands' type, or the type
// that they are summed in.
type Gemm struct {
	Batch, M, N, K int64
	A, B, Out      Matrix
	TF32           bool
	Workspace      View
	ByDefault      bool // no variant asked for it
}

// Matrix is a batch of matrices as BLAS describes them, in elements.
type Matrix struct {
	View
	ColumnMajor bool
	Leading     int64 // from one row to the next, or one column if ColumnMajor
	BatchStride int64
}

// Gemm adds a product by cuBLAS.
func (b *Builder) Gemm(g Gemm) { b.steps = append(b.steps, Step{Gemm: &g}) }
