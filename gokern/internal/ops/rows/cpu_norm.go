package rows

import (
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// normArrays holds a norm's arrays. One that is absent has nil Data; sum and residual come together.
type normArrays struct{ out, sum, x, residual, weight, bias cpu.Array }

// hostWeight returns the weight, or with an offset their sum in the type that is computed in.
func (j job) hostWeight(m ops.Memory) (cpu.Array, error) {
	switch {
	case !j.offset.IsNumber():
		return hostArray(m, j.weight), nil
	case j.x.Type == tensor.Float64:
		return offsetWeight(m.Array(j.weight), m.Float(j.offset))
	}
	return offsetWeight(m.Array(j.weight), float32(m.Float(j.offset)))
}

func offsetWeight[T vec.Float](weight cpu.Array, offset T) (cpu.Array, error) {
	sums := cpu.Make[T](weight.Scope, weight.Count())
	dense := cpu.Array{Data: unsafe.Pointer(&sums[0]), Layout: tensor.Dense(vec.TypeOf[T](), weight.Shape, nil), Scope: weight.Scope}
	err := cpu.Convert(dense, weight)
	for lo, hi := range cpu.Steps(weight.Scope, len(sums)) {
		for i := lo; i < hi; i++ {
			sums[i] += offset
		}
	}
	return dense, err
}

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

func (k *cpuNorm[T]) Reduce(b *cpu.Block[T], stats []rowMoments) {
	if k.residual.Data != nil {
		b.Store(cpuSum, func(sum []T) { vec.Add(sum, b.Load(cpuX), b.Load(cpuResidual)) })
	}
	x, count := k.input(b), float64(b.Cols)
	origins, sums, squares := b.Numbers()
	if vec.MomentsOfRows(origins, squares, x, int(b.Cols), nil); !k.centre {
		for row := range stats {
			stats[row] = rowMoments{count: count, squares: squares[row]}
		}
		return
	}
	for row := range origins {
		origins[row] /= count
	}
	vec.MomentsOfRows(sums, squares, x, int(b.Cols), origins)
	for row := range stats {
		stats[row] = centred(count, origins[row], sums[row], squares[row])
	}
}

func (*cpuNorm[T]) Merge(left, right rowMoments) rowMoments { return left.merged(right) }

func (k *cpuNorm[T]) Finish(b *cpu.Block[T], stats []rowMoments) {
	x := k.input(b)
	origins, factors, offsets := b.Numbers()
	for row := range stats {
		factors[row] = stats[row].squares
	}
	if vec.InverseRoots(factors, stats[0].count, k.eps); k.centre {
		for row := range stats {
			origins[row], offsets[row] = stats[row].origin, -stats[row].offset*factors[row]
		}
	} else {
		origins, offsets = nil, nil
	}
	b.Store(cpuOut, func(out []T) {
		vec.AffineRows(out, x, int(b.Cols), origins, factors, offsets)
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
