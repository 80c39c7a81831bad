package rows

import (
	"math"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// softmaxCPU sets out to the softmax, or its logarithm, of scale*x along axis. The arrays have one
// floating-point type, and scale and the product are rounded to its compute type. A row that holds
// NaN or +Inf, or nothing but -Inf, becomes NaN.
func softmaxCPU(out, x cpu.Array, axis int, scale float64, log bool) error {
	if out.Shape[axis] <= tinyRow && scale == 1 && out.Type == out.Type.Compute() {
		return tinySoftmaxCPU(out, x, axis, log)
	}
	arrays := []cpu.Array{cpuOut: out, cpuX: x}
	if out.Type == tensor.Float64 {
		return cpu.Rows(arrays, axis, &cpuSoftmax[float64]{scale, log})
	}
	return cpu.Rows(arrays, axis, &cpuSoftmax[float32]{float32(scale), log})
}

// The places of the arrays in a call of [cpu.Rows].
const (
	cpuOut = iota
	cpuX
	cpuSum
	cpuResidual
	cpuWeight
	cpuBias
)

// cpuSoftmax is the [cpu.RowKernel] of softmax.
type cpuSoftmax[T vec.Float] struct {
	scale T
	log   bool
}

// expSum is the sum of exp(v - rowMax) over some values v, of which none is above rowMax.
type expSum struct{ rowMax, sum float64 }

func (k *cpuSoftmax[T]) Reduce(b *cpu.Block[T], stats []expSum) {
	x, terms := k.scaled(b), b.Scratch()
	maxima, sums, spare := b.Numbers()
	vec.MaxOfRows(maxima, x, int(b.Cols))
	for row, rowMax := range maxima {
		if rowMax < -math.MaxFloat64 { // a finite one lets a part that is all -Inf sum to zero, and not to NaN
			maxima[row] = -math.MaxFloat64
		}
	}
	exponentiate(b, terms, x, maxima)
	vec.MomentsOfRows(sums, spare, terms, int(b.Cols), nil)
	for row := range stats {
		stats[row] = expSum{maxima[row], sums[row]}
	}
}

func (*cpuSoftmax[T]) Merge(left, right expSum) expSum {
	rowMax := max(left.rowMax, right.rowMax)
	return expSum{rowMax, left.sum*math.Exp(left.rowMax-rowMax) + right.sum*math.Exp(right.rowMax-rowMax)}
}

func (k *cpuSoftmax[T]) Finish(b *cpu.Block[T], stats []expSum) {
	maxima, byRow, _ := b.Numbers()
	for row, s := range stats {
		if maxima[row] = s.rowMax; k.log {
			byRow[row] = s.sum
		} else {
			byRow[row] = 1 / s.sum
		}
	}
	b.Store(cpuOut, func(out []T) {
		if k.log {
			vec.Log(byRow, byRow)
			vec.Affine(byRow, byRow, 0, -1, 0)
			vec.AffineRows(out, k.scaled(b), int(b.Cols), maxima, nil, byRow)
			return
		}
		terms := b.Scratch()
		if !b.Whole {
			exponentiate(b, terms, k.scaled(b), maxima)
		}
		vec.AffineRows(out, terms, int(b.Cols), nil, byRow, nil)
	})
}

// scaled returns scale*x, for which it may use the scratch.
func (k *cpuSoftmax[T]) scaled(b *cpu.Block[T]) []T {
	x := b.Load(cpuX)
	if k.scale == 1 {
		return x
	}
	product := b.Scratch()
	vec.Affine(product, x, 0, float64(k.scale), 0)
	return product
}

// exponentiate sets terms to exp(x - rowMax).
func exponentiate[T vec.Float](b *cpu.Block[T], terms, x []T, maxima []float64) {
	vec.AffineRows(terms, x, int(b.Cols), maxima, nil, nil)
	vec.Exp(terms, terms)
}
