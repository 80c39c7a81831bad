package rows

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

var (
	cpuFloats = []tensor.DType{tensor.Float16, tensor.BFloat16, tensor.Float32, tensor.Float64}
	// Beside the usual shapes: rows of two and three blocks, alone and interleaved.
	cpuShapes = slices.Concat(cputest.Shapes[1:], []tensor.Shape{{2, 4097}, {8200}})
)

// cpuRowOps are the operations over the last axis, without their options.
var cpuRowOps = map[string]func(out, x cpu.Array) error{
	"softmax":     func(out, x cpu.Array) error { return softmaxCPU(out, x, x.Rank()-1, 1, false) },
	"log_softmax": func(out, x cpu.Array) error { return softmaxCPU(out, x, x.Rank()-1, 1, true) },
	"layer_norm":  func(out, x cpu.Array) error { return normCPU(normArrays{out: out, x: x}, 1e-5, true) },
	"rms_norm":    func(out, x cpu.Array) error { return normCPU(normArrays{out: out, x: x}, 1e-6, false) },
}

// filled returns an array whose elements, in row-major order, are value's results.
func filled(t testing.TB, l tensor.Layout, value func(i int) float64) cputest.Array {
	values := make([]float64, l.Count())
	for i := range values {
		values[i] = value(i)
	}
	source := cpu.Scalar(&values[0])
	source.Layout = tensor.Dense(tensor.Float64, l.Shape, nil)
	a := cputest.New(l)
	if err := cpu.Convert(a.Array, source); err != nil {
		t.Fatal(err)
	}
	return a
}

// gaussian returns an array with a random layout and normally distributed values.
func gaussian(t testing.TB, rng *rand.Rand, dtype tensor.DType, shape tensor.Shape, mean float64) cputest.Array {
	return filled(t, cputest.RandomLayout(rng, dtype, shape), func(int) float64 { return mean + 3*rng.NormFloat64() })
}

// byRows applies reference to each row of x along axis, and returns a look-up of the results.
func byRows(x cputest.Array, axis int, reference func(row []float64) []float64) func(index []int64) float64 {
	results := cputest.Dense(tensor.Float64, x.Shape...)
	starts := slices.Clone(x.Shape)
	starts[axis] = 1
	for start := range cputest.Indices(starts) {
		index, row := slices.Clone(start), make([]float64, x.Shape[axis])
		for i := range row {
			index[axis] = int64(i)
			row[i] = x.Get(index).Float()
		}
		for i, y := range reference(row) {
			index[axis] = int64(i)
			results.Set(index, cputest.Float(y))
		}
	}
	return func(index []int64) float64 { return results.Get(index).Float() }
}

// compensatedSum adds up term over row by Kahan's method.
func compensatedSum(row []float64, term func(float64) float64) float64 {
	var sum, lost float64
	for _, x := range row {
		y := term(x) - lost
		next := sum + y
		sum, lost = next, next-sum-y
	}
	return sum
}

// allowance is the rounding of want to dtype, plus some roundings in the compute type of a quantity of
// the given size. A float64 reference errs as much as the result, and so gets more.
func allowance(dtype tensor.DType, want, size float64) float64 {
	roundings := 1.5
	if dtype == tensor.Float64 {
		roundings = 6
	}
	return cputest.Ulp(dtype, want)/2 + roundings*cputest.Ulp(dtype.Compute(), size)
}

func TestCPUHardRows(t *testing.T) {
	inf, nan, ln2 := math.Inf(1), math.NaN(), math.Ln2
	then := func(n int, value float64, last ...float64) []float64 {
		return append(slices.Repeat([]float64{value}, n), last...)
	}
	for _, c := range []struct {
		op      string
		types   []tensor.DType
		x, want []float64
	}{
		{"softmax", cpuFloats, then(32767, -inf, 0), then(32767, 0, 1)},
		{"softmax", cpuFloats, then(2, -inf), then(2, nan)},
		{"softmax", cpuFloats, then(2, 1000), then(2, 0.5)},
		{"softmax", cpuFloats[2:3], then(262144, 0), then(262144, 1.0/262144)},
		{"softmax", cpuFloats, then(5000, -inf), then(5000, nan)},
		{"softmax", cpuFloats, then(5000, 1, inf), then(5001, nan)},
		{"softmax", cpuFloats, then(5000, -inf, nan), then(5001, nan)},
		{"log_softmax", cpuFloats, then(1, -inf, 60000, 60000), then(1, -inf, -ln2, -ln2)},
		{"log_softmax", cpuFloats[1:], then(2, 3e38), then(2, -ln2)},
		{"log_softmax", cpuFloats, then(9, -inf), then(9, nan)},
		{"log_softmax", cpuFloats, then(9, 1, inf), then(10, nan)},
		{"log_softmax", cpuFloats, then(15, 1, nan), then(16, nan)},
		{"layer_norm", cpuFloats[2:], []float64{40000, 40001, 40002, 40003}, []float64{-1.341635, -0.447212, 0.447212, 1.341635}},
		{"layer_norm", cpuFloats, then(5000, 0.1), then(5000, 0)},
		{"layer_norm", cpuFloats, then(5000, 1, -inf), then(5001, nan)},
		{"rms_norm", cpuFloats, then(100, 60000), then(100, 1)},
		{"rms_norm", cpuFloats, then(9, 0), then(9, 0)},
		{"rms_norm", cpuFloats, then(5000, 1, inf), then(5000, 0, nan)},
		{"rms_norm", cpuFloats, then(9, 1, nan), then(10, nan)},
	} {
		t.Run(c.op, func(t *testing.T) {
			for _, dtype := range c.types {
				x := filled(t, tensor.Dense(dtype, tensor.Shape{int64(len(c.x))}, nil), func(i int) float64 { return c.x[i] })
				x.CheckNear(t, cpuRowOps[c.op](x.Array, x.Array), func(i []int64) (float64, float64) {
					return c.want[i[0]], 2e-6 * math.Abs(c.want[i[0]])
				})
			}
		})
	}
}

// A row alone is shared among threads, and a row in a batch is not. Batches also take it through
// buffers, transposed and beside others.
func TestCPURowBitsDependOnlyOnTheRow(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	rng := cputest.Rand()
	for _, shape := range []tensor.Shape{{4097, 5}, {255, 67}, {19, 9001}, {4, 270001}} {
		for _, dtype := range []tensor.DType{tensor.BFloat16, tensor.Float32, tensor.Float64} {
			if shape[1] > 10000 && dtype != tensor.Float64 {
				continue // only float64 would show a change in the order of merges
			}
			x, place := gaussian(t, rng, dtype, shape, 1), rng.Int64N(shape[0])
			row, alone, among := cputest.Dense(dtype, shape[1]), cputest.Dense(dtype, shape[1]), cputest.Dense(dtype, shape[1])
			cpu.Copy(row.Array, x.Select(0, place))
			for name, run := range cpuRowOps {
				out := cputest.New(tensor.Dense(dtype, shape, rng.Perm(2)))
				runtime.GOMAXPROCS(1)
				if err := run(out.Array, x.Array); err != nil {
					t.Fatal(name, err)
				}
				cpu.Copy(among.Array, out.Select(0, place))
				runtime.GOMAXPROCS(3)
				if err := run(alone.Array, row.Array); err != nil || !slices.Equal(bytesOf(alone), bytesOf(among)) {
					t.Fatalf("%s: row %d of %v differs when alone (error %v)", name, place, x.Array, err)
				}
			}
		}
	}
}

func bytesOf(dense cputest.Array) []byte { return vec.View[byte](dense.Data, int(dense.Bytes())) }

func BenchmarkCPU(b *testing.B) {
	rng := cputest.Rand()
	for _, c := range []struct {
		dtype tensor.DType
		shape tensor.Shape
	}{
		{tensor.Float32, tensor.Shape{4096, 4096}}, {tensor.Float32, tensor.Shape{65536, 768}},
		{tensor.Float32, tensor.Shape{1, 1 << 24}}, {tensor.Float32, tensor.Shape{1 << 18, 64}},
		{tensor.Float32, tensor.Shape{1 << 21, 8}}, {tensor.Float32, tensor.Shape{1 << 22, 4}},
		{tensor.Float32, tensor.Shape{8, 64}},
		{tensor.BFloat16, tensor.Shape{4096, 4096}}, {tensor.Float64, tensor.Shape{4096, 4096}},
	} {
		b.Run(fmt.Sprintf("%s-%dx%d", c.dtype.Short(), c.shape[0], c.shape[1]), func(b *testing.B) {
			out := cputest.Dense(c.dtype, c.shape...)
			x := filled(b, out.Layout, func(int) float64 { return rng.NormFloat64() })
			rms := normArrays{out: out.Array, x: x.Array, weight: x.Select(0, 0)}
			layer := rms
			layer.bias = rms.weight
			cputest.Benchmark(b, "softmax", func() error { return softmaxCPU(out.Array, x.Array, 1, 1, false) }, out, x)
			cputest.Benchmark(b, "columns", func() error { return softmaxCPU(out.Array, x.Array, 0, 1, false) }, out, x)
			cputest.Benchmark(b, "layer_norm", func() error { return normCPU(layer, 1e-5, true) }, out, x)
			cputest.Benchmark(b, "rms_norm", func() error { return normCPU(rms, 1e-6, false) }, out, x)
		})
	}
}
