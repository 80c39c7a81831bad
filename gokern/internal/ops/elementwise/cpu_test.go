package elementwise

import (
	"testing"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/tensor"
)

func TestCPUAgainstExactArithmetic(t *testing.T) {
	for _, op := range []struct {
		name      string
		run       func(cpu.Array, []cpu.Array) error
		inputs    int
		types     []tensor.DType
		reference func(v []cputest.Value) cputest.Value
	}{
		{"add", addCPU, 2, tensor.DTypes, func(v []cputest.Value) cputest.Value { return cputest.Add(v[0], v[1]) }},
		{"mul", mulCPU, 2, tensor.DTypes, func(v []cputest.Value) cputest.Value { return cputest.Mul(v[0], v[1]) }},
		{"saxpy", saxpyCPU, 3, tensor.DTypes[3:], func(v []cputest.Value) cputest.Value { return cputest.FMA(v[0], v[1], v[2]) }},
	} {
		t.Run(op.name, func(t *testing.T) {
			rng := cputest.Rand()
			for _, shape := range cputest.Shapes {
				for _, result := range op.types {
					out := cputest.Random(rng, result, shape)
					operands, in := make([]cputest.Array, op.inputs), make([]cpu.Array, op.inputs)
					for i := range in {
						switch rng.IntN(5) {
						case 0:
							operands[i], in[i] = out.Clone(), out.Array
							continue
						case 1, 2:
							operands[i] = cputest.RandomOperand(rng, result, shape)
						default:
							operands[i] = cputest.RandomOperand(rng, tensor.DTypes[rng.IntN(len(tensor.DTypes))], shape)
						}
						in[i] = operands[i].Array
					}
					values := make([]cputest.Value, op.inputs)
					out.Check(t, op.run(out.Array, in), func(index []int64) cputest.Value {
						for i, x := range operands {
							if values[i] = x.Get(index); x.Rank() > 0 {
								values[i] = values[i].To(result)
							}
							values[i] = values[i].To(result.Compute())
						}
						return op.reference(values).To(result)
					}, in...)
				}
			}
		})
	}
}

func TestCPUOnlyScalarsKeepTheirPrecision(t *testing.T) {
	one := tensor.Shape{1}
	for _, c := range []struct {
		a    float64
		b    cputest.Array
		want float64
	}{
		{0.001, cputest.Of(tensor.Float64, nil, 1e5), 100.0625}, // 0.001 is 0.0010004 in float16
		{3, cputest.Of(tensor.Int64, nil, 2049), 6148},
		{3, cputest.Of(tensor.Int64, one, 2049), 6144},
	} {
		out := cputest.Dense(tensor.Float16, 1)
		in := []cpu.Array{cputest.Of(tensor.Float16, one, c.a).Array, c.b.Array}
		out.Check(t, mulCPU(out.Array, in), cputest.Of(tensor.Float16, one, c.want).Get, in...)
	}
}

func BenchmarkCPUAdd(b *testing.B) {
	const n, side = 1 << 24, 1 << 12
	dense := func(t tensor.DType, shape ...int64) tensor.Layout { return tensor.Dense(t, shape, nil) }
	f32 := tensor.Float32
	for _, c := range []struct {
		name string
		x, y tensor.Layout
	}{
		{"small", dense(f32, 16, 16), dense(f32, 16, 16)},
		{"small-broadcast", dense(f32, 16, 16), dense(f32, 16)},
		{"f32", dense(f32, n), dense(f32, n)},
		{"f32-larger", dense(f32, 4*n), dense(f32, 4*n)},
		{"f16", dense(tensor.Float16, n), dense(tensor.Float16, n)},
		{"bf16", dense(tensor.BFloat16, n), dense(tensor.BFloat16, n)},
		{"scalar", dense(f32, n), dense(tensor.Float64)},
		{"short-rows", dense(f32, n/4, 3), dense(f32, 3)},
		{"column", dense(f32, side, side), dense(f32, side, 1)},
		{"transposed", dense(f32, side, side), tensor.Dense(f32, tensor.Shape{side, side}, []int{1, 0})},
	} {
		out, x, y := cputest.New(c.x), cputest.New(c.x), cputest.New(c.y)
		in := []cpu.Array{x.Array, y.Array}
		cputest.Benchmark(b, c.name, func() error { return addCPU(out.Array, in) }, out, x, y)
	}
}
