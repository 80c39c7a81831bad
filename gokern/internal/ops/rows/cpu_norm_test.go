package rows

import (
	"math"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/tensor"
)

// normCase holds the arrays of [normArrays], with their memory.
type normCase struct{ out, sum, x, residual, weight, bias cputest.Array }

// standardise normalises row, and returns what it was divided by.
func standardise(row []float64, eps float64, centre bool) float64 {
	n := float64(len(row))
	for pass := 0; centre && pass < 2; pass++ { // the second removes the rounding of the first mean
		mean := compensatedSum(row, func(x float64) float64 { return x }) / n
		for i := range row {
			row[i] -= mean
		}
	}
	deviation := math.Sqrt(compensatedSum(row, func(x float64) float64 { return x * x })/n + eps)
	for i := range row {
		row[i] /= deviation
	}
	return deviation
}

func (c normCase) check(t *testing.T, centre bool) {
	t.Helper()
	const eps = 1e-3
	input := c.x
	if c.residual.Data != nil {
		input = cputest.Dense(c.sum.Type, c.x.Shape...)
		for index := range cputest.Indices(c.x.Shape) {
			input.Set(index, cputest.Float(c.x.Get(index).Float()+c.residual.Get(index).Float()).To(c.sum.Type))
		}
	}
	plain := byRows(input, input.Rank()-1, func(row []float64) []float64 {
		standardise(row, eps, centre)
		return row
	})
	err := normCPU(normArrays{c.out.Array, c.sum.Array, c.x.Array, c.residual.Array, c.weight.Array, c.bias.Array}, eps, centre)
	if c.residual.Data != nil {
		c.sum.Check(t, err, input.Get)
	}
	c.out.CheckNear(t, err, func(index []int64) (float64, float64) {
		weight, bias := 1.0, 0.0
		if c.weight.Data != nil {
			weight = c.weight.Get(index).Float()
		}
		if c.bias.Data != nil {
			bias = c.bias.Get(index).Float()
		}
		y := plain(index)
		return y*weight + bias, allowance(c.out.Type, y*weight+bias, max(math.Abs(y), 1)*math.Abs(weight)+math.Abs(bias))
	})
}

func TestCPUNormsAgainstFloat64(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range cpuShapes {
		for _, dtype := range cpuFloats {
			for _, centre := range []bool{false, true} {
				operand := func(shape tensor.Shape) cputest.Array {
					return gaussian(t, rng, []tensor.DType{dtype, dtype.Compute()}[rng.IntN(2)], shape, 0)
				}
				c := normCase{out: gaussian(t, rng, dtype, shape, 0), x: gaussian(t, rng, dtype, shape, 1)}
				for _, a := range []*cputest.Array{&c.weight, &c.bias} {
					if rng.IntN(3) > 0 {
						*a = operand(shape[len(shape)-1:])
					}
				}
				if rng.IntN(2) == 0 {
					c.residual = operand(shape)
					c.sum = cputest.New(cputest.RandomLayout(rng, c.residual.Type, shape))
				}
				if rng.IntN(4) == 0 {
					c.x.Strides[rng.IntN(len(shape))] = 0
				}
				c.check(t, centre)
			}
		}
	}
}

func TestCPUNormsInPlace(t *testing.T) {
	rng := cputest.Rand()
	for _, shape := range []tensor.Shape{{40, 70}, {4100}} {
		for _, dtype := range []tensor.DType{tensor.Float16, tensor.Float32} {
			for _, out := range []int{0, 1, 2} {
				for _, sum := range []int{0, 1, 3} {
					var a [4]cputest.Array
					for i := range a {
						a[i] = gaussian(t, rng, dtype, shape, 0)
					}
					if out != sum {
						normCase{x: a[0], residual: a[1], out: a[out], sum: a[sum]}.check(t, true)
					}
				}
			}
		}
	}
}

func TestCPULayerNormOfLongRowsWithLargeMeans(t *testing.T) {
	for dtype, mean := range map[tensor.DType]float64{tensor.Float32: 1e6, tensor.Float64: 1e14} {
		x := gaussian(t, cputest.Rand(), dtype, tensor.Shape{270001}, mean)
		normCase{out: x, x: x}.check(t, true)
	}
}
