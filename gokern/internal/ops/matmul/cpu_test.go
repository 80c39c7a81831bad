package matmul

import (
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// cpuSizes are m, n and k that reach each method, its edges, several blocks and steps, and a k that is cut.
var cpuSizes = [][3]int64{
	{1, 1, 1}, {2, 3, 0}, {7, 40, 0}, {1, 40, 0}, {3, 2, 5}, {1, 300, 130}, {4, 4133, 7}, {70, 2, 259}, {5, 5, 1},
	{6, 32, 256}, {55, 67, 259}, {775, 7, 9}, {7, 391, 9}, {1, 1, 20001}, {2, 33, 8200}, {5, 6, 16390},
}

// filled returns an array in a random layout, and its values in row-major order.
func filled(rng *rand.Rand, t tensor.DType, draw func() float64, shape ...int64) (cputest.Array, []float64) {
	var palette [61]cputest.Value
	for i := range palette {
		palette[i] = cputest.Float(draw()).To(t)
	}
	a, values := cputest.New(cputest.RandomLayout(rng, t, shape)), []float64{}
	for index := range cputest.Indices(shape) {
		value := palette[rng.IntN(len(palette))]
		a.Set(index, value)
		values = append(values, value.Float())
	}
	return a, values
}

// runOnCPU calls an operation, less its precision. An argument is an array, an activation's name or nil.
func runOnCPU(op *ops.Op, out cputest.Array, given ...any) error {
	given = append(given, "exact")
	args, memory := make([]ops.Arg, len(given)), make([]ops.Pointer, len(given), len(given)+1)
	for i, arg := range given {
		switch arg := arg.(type) {
		case cputest.Array:
			args[i], memory[i] = ops.View{Layout: arg.Layout, Buffer: i}.AsArg(), arg.Data
		case string:
			args[i] = ops.Arg{Kind: ops.Text, Text: arg}
		}
	}
	return op.CPU(args, []ops.View{{Layout: out.Layout, Buffer: len(args)}})(ops.Memory{Buffers: append(memory, out.Data)})
}

func dotOf(a, b []float64) (sum float64) {
	for i, x := range a {
		sum += x * b[i]
	}
	return sum
}

func TestCPULinearOfIntegersIsRoundedOnce(t *testing.T) {
	rng := cputest.Rand()
	draw := func() float64 { return float64(rng.IntN(31) - 15) }
	for _, dtype := range tensor.DTypes[3:] {
		for _, size := range append(cpuSizes, cpuSizes...) {
			m, n, k := size[0], size[1], size[2]
			x, xs := filled(rng, dtype, draw, m, k)
			weight, ws := filled(rng, dtype, draw, n, k)
			bias, biases := filled(rng, dtype, draw, n)
			out, residuals := filled(rng, dtype, draw, m, n)
			out.Check(t, runOnCPU(Linear, out, x, weight, bias, "relu", out), func(i []int64) cputest.Value {
				sum := dotOf(xs[i[0]*k:][:k], ws[i[1]*k:]) + biases[i[1]]
				return cputest.Float(max(sum, 0) + residuals[i[0]*n+i[1]]).To(dtype)
			}, x.Array, weight.Array)
		}
	}
}

func TestCPURunsOfSmallProducts(t *testing.T) {
	rng := cputest.Rand()
	draw := func() float64 { return float64(rng.IntN(31) - 15) }
	sizes := [][4]int64{{700, 3, 2, 2}, {30, 1, 1, 70}, {20, 5, 16, 3}, {9, 6, 19, 130}, {2, 7, 150, 2}, {1, 10, 1100, 1}, {11, 1, 7, 43}, {11, 21, 1, 9}}
	for _, dtype := range tensor.DTypes[3:] {
		for _, size := range sizes {
			count, m, n, k := size[0], size[1], size[2], size[3]
			a, as := filled(rng, dtype, draw, count, m, k)
			b, bs := filled(rng, dtype, draw, count, k, n)
			out, _ := filled(rng, dtype, draw, count, m, n)
			out.Check(t, runOnCPU(Matmul, out, a, b), func(i []int64) cputest.Value {
				var sum float64
				for inner := range k {
					sum += as[(i[0]*m+i[1])*k+inner] * bs[(i[0]*k+inner)*n+i[2]]
				}
				return cputest.Float(sum).To(dtype)
			}, a.Array, b.Array)
		}
	}
}

func TestCPUBatchesBroadcast(t *testing.T) {
	rng := cputest.Rand()
	draw := func() float64 { return float64(rng.IntN(31) - 15) }
	for _, size := range cpuSizes[:11] {
		m, n, k := size[0], size[1], size[2]
		a, as := filled(rng, tensor.Float32, draw, 2, 1, m, k)
		b, bs := filled(rng, tensor.Float32, draw, 3, k, n)
		out, _ := filled(rng, tensor.Float32, draw, 2, 3, m, n)
		out.Check(t, runOnCPU(Matmul, out, a, b), func(i []int64) cputest.Value {
			var sum float64
			for inner := range k {
				sum += as[(i[0]*m+i[2])*k+inner] * bs[(i[1]*k+inner)*n+i[3]]
			}
			return cputest.Float(sum).To(tensor.Float32)
		}, a.Array, b.Array)
	}
}

func TestCPUActivations(t *testing.T) {
	shape := tensor.Shape{7, 1}
	for name, want := range map[string]func(float64) float64{
		"relu": func(x float64) float64 { return max(x, 0) }, "gelu": cputest.Gelu, "gelu_tanh": cputest.GeluTanh, "silu": cputest.Silu,
	} {
		for _, dtype := range tensor.DTypes[3:] {
			x := cputest.Of(dtype, shape, -3, -0.25, 0, 1.5, 100, math.Inf(1), math.NaN())
			out := cputest.Dense(dtype, shape...)
			err := runOnCPU(Linear, out, x, cputest.Of(dtype, tensor.Shape{1, 1}, 0.5), nil, name, nil)
			out.CheckNear(t, err, func(i []int64) (float64, float64) {
				y := want(x.Get(i).Float() / 2)
				return y, cputest.Ulp(dtype, y) + 1e-14*math.Abs(y)
			})
		}
	}
}

func TestCPUZeroTimesInfinityIsNaN(t *testing.T) {
	rng := cputest.Rand()
	for _, size := range cpuSizes[4:12] {
		x, _ := filled(rng, tensor.Float32, func() float64 { return 0 }, size[0], size[2])
		weight, _ := filled(rng, tensor.Float32, rng.Float64, size[1], size[2])
		weight.Set([]int64{1, size[2] - 1}, cputest.Float(math.Inf(1)).To(tensor.Float32))
		out := cputest.Dense(tensor.Float32, size[0], size[1])
		out.Check(t, runOnCPU(Linear, out, x, weight, nil, nil, nil), func(i []int64) cputest.Value {
			if i[1] == 1 {
				return cputest.Float(math.NaN()).To(tensor.Float32)
			}
			return cputest.Value{Type: tensor.Float32}
		})
	}
}

func TestCPUBitsDoNotDependOnTheCores(t *testing.T) {
	rng := cputest.Rand()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, size := range [][3]int64{{301, 333, 300}, {2, 2051, 301}, {2, 2051, 302}, {3, 2051, 303}, {9, 70, 17000}} {
		x, _ := filled(rng, tensor.Float32, rng.NormFloat64, size[0], size[2])
		weight, _ := filled(rng, tensor.Float32, rng.NormFloat64, size[1], size[2])
		first := cputest.Dense(tensor.Float32, size[0], size[1])
		for _, cores := range []int{1, 3, 64} {
			runtime.GOMAXPROCS(cores)
			out := cputest.New(first.Layout)
			err := runOnCPU(Linear, out, x, weight, nil, "gelu", nil)
			if cores == 1 {
				first = out
			}
			out.Check(t, err, first.Get)
		}
	}
}

// The sizes are m, n and two lengths of k. They reach each method, with a k that is cut and one that is not.
func TestCPULongSumsDoNotDrift(t *testing.T) {
	cputest.EachLongSums(t, func(s cputest.LongSums) {
		for _, size := range [][4]int64{{8, 8, 256, 256}, {7, 9, 1 << 17, 1 << 22}, {130, 130, 1 << 10, 1 << 16}, {2, 40, 1 << 14, 1 << 21}} {
			x, weight := s.Terms(size[0], size[2], size[3]), s.Terms(size[1], size[2], size[3])
			out := cputest.Dense(s.Type, size[0], size[1])
			s.Check(out, runOnCPU(Linear, out, x.Array, weight.Array, nil, nil, nil), 6, 32, func(i []int64) float64 {
				return x.Dot(i[0], weight, i[1])
			})
		}
	})
}
