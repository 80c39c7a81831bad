package rows

import (
	"math"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// normArrays holds a norm's arrays. One that is absent has nil Data; sum and residual come together.
type normArrays struct{ out, sum, x, residual, weight, bias cpu.Array }

// normCPU sets out to the layer norm (if centre) or the RMS norm of x over its last axis, times
// weight, plus bias. Given a residual, it sets sum to x + residual and normalises that as stored.
// Either result may be the same memory as x or as residual.
//
// The statistics are float64 for every type, so the squares of large float32 do not overflow.
func normCPU(a normArrays, eps float64, centre bool) error {
	arrays := []cpu.Array{
		cpuOut: a.out, cpuX: a.x, cpuSum: a.sum, cpuResidual: a.residual, cpuWeight: a.weight, cpuBias: a.bias,
	}
	if a.out.Type == tensor.Float64 {
		return cpu.Rows(arrays, a.out.Rank()-1, &cpuNorm[float64]{a, eps, centre})
	}
	return cpu.Rows(arrays, a.out.Rank()-1, &cpuNorm[float32]{a, eps, centre})
}

// cpuNorm is the [cpu.RowKernel] of the norms.
type cpuNorm[T vec.Float] struct {
	normArrays
	eps    float64
	centre bool
}

// rowMoments describes count values by the sum of their squared distances from origin + offset. That
// point is zero for the RMS norm, and otherwise their mean, kept in two parts because rounding a
// large mean would swamp the distances.
type rowMoments struct{ count, origin, offset, squares float64 }

func (k *cpuNorm[T]) Measure(b *cpu.Block[T], stats []rowMoments) {
	if k.residual.Data != nil {
		b.Store(cpuSum, func(sum []T) { vec.Add(sum, b.Load(cpuX), b.Load(cpuResidual)) })
	}
	x, count := k.input(b), float64(b.Cols)
	for row := range stats {
		values := b.Row(x, row)
		sum, squares := vec.Moments(values, 0)
		if !k.centre {
			stats[row] = rowMoments{count: count, squares: squares}
			continue
		}
		origin := sum / count
		sum, squares = vec.Moments(values, origin)
		offset := sum / count
		stats[row] = rowMoments{count, origin, offset, max(squares-sum*offset, 0)}
	}
}

// Merge is the pairwise update of Chan, Golub and LeVeque.
func (*cpuNorm[T]) Merge(left, right rowMoments) rowMoments {
	count := left.count + right.count
	gap := (right.origin - left.origin) + (right.offset - left.offset)
	step := gap * (right.count / count)
	return rowMoments{count, left.origin, left.offset + step, left.squares + right.squares + gap*step*left.count}
}

func (k *cpuNorm[T]) Finish(b *cpu.Block[T], stats []rowMoments) {
	x := k.input(b)
	b.Store(cpuOut, func(out []T) {
		for row, s := range stats {
			factor := 1 / math.Sqrt(s.squares/s.count+k.eps)
			// Without a mean the last term must be -0, which changes nothing even if factor is infinite.
			offset := math.Copysign(0, -1)
			if k.centre {
				offset = -s.offset * factor
			}
			vec.Affine(b.Row(out, row), b.Row(x, row), s.origin, factor, offset)
		}
		switch weighted, biased := k.weight.Data != nil, k.bias.Data != nil; {
		case weighted && biased:
			vec.FMA(out, out, b.Load(cpuWeight), b.Load(cpuBias))
		case weighted:
			vec.Mul(out, out, b.Load(cpuWeight))
		case biased:
			vec.Add(out, out, b.Load(cpuBias))
		}
	})
}

// input returns the values to normalise.
func (k *cpuNorm[T]) input(b *cpu.Block[T]) []T {
	if k.residual.Data != nil {
		return b.Load(cpuSum)
	}
	return b.Load(cpuX)
}
