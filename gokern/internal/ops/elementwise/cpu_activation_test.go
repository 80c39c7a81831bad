package elementwise

import (
	"math"
	"testing"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/tensor"
)

var cpuActivations = []struct {
	name      string
	run       func(cpu.Array, []cpu.Array) error
	inputs    int
	reference func(a, b float64) float64
}{
	{"gelu", geluCPU, 1, func(x, _ float64) float64 { return cputest.Gelu(x) }},
	{"gelu_tanh", geluTanhCPU, 1, func(x, _ float64) float64 { return cputest.GeluTanh(x) }},
	{"bias_gelu", biasGeluCPU, 2, func(x, bias float64) float64 { return cputest.Gelu(x + bias) }},
	{"bias_gelu_tanh", biasGeluTanhCPU, 2, func(x, bias float64) float64 { return cputest.GeluTanh(x + bias) }},
	{"silu_mul", siluMulCPU, 2, func(gate, up float64) float64 { return cputest.Silu(gate) * up }},
}

func TestCPUActivationsAgainstFloat64(t *testing.T) {
	rng := cputest.Rand()
	for _, op := range cpuActivations {
		t.Run(op.name, func(t *testing.T) {
			for _, shape := range cputest.Shapes {
				for _, result := range tensor.DTypes[3:] {
					out, other := cputest.Random(rng, result, shape), cputest.RandomOperand(rng, result, shape)
					x, in := out.Clone(), []cpu.Array{out.Array, other.Array}
					if rng.IntN(2) == 0 {
						x = cputest.RandomOperand(rng, result, shape)
						in[0] = x.Array
					}
					out.CheckNear(t, op.run(out.Array, in[:op.inputs]), func(index []int64) (float64, float64) {
						want := op.reference(x.Get(index).Float(), other.Get(index).Float())
						// In float64 the rounding of the exponential's argument shows, in the reference too.
						return want, 0.6*cputest.Ulp(result, want) + 1e-12*math.Abs(want) + 1e-290
					})
				}
			}
		})
	}
}

func TestCPUGeluOfExtremes(t *testing.T) {
	inf, nan, shape := math.Inf(1), math.NaN(), tensor.Shape{7}
	for _, op := range cpuActivations[:2] {
		for _, result := range tensor.DTypes[3:] {
			x := cputest.Of(result, shape, -1000, -14, 11, 1000, inf, -inf, nan)
			want := []float64{0, 0, 11, 1000, inf, nan, nan}
			x.CheckNear(t, op.run(x.Array, []cpu.Array{x.Array}), func(i []int64) (float64, float64) { return want[i[0]], 1e-40 })
		}
	}
}

func BenchmarkCPUActivations(b *testing.B) {
	const side = 1 << 12
	out, x := cputest.Dense(tensor.Float32, side, side), cputest.Dense(tensor.Float32, side, side)
	in := []cpu.Array{x.Array, x.Select(0, 0)}
	for _, op := range cpuActivations {
		cputest.Benchmark(b, op.name, func() error { return op.run(out.Array, in[:op.inputs]) }, out, x)
	}
}
