package vec_test

import (
	"math"
	"slices"
	"testing"
	"unsafe"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// lengths lie on both sides of each routine's step.
var lengths = []int{1, 3, 4, 7, 8, 9, 15, 16, 17, 63, 64, 65, 1027}

func run(values []cputest.Value) cputest.Array {
	a := cputest.Dense(values[0].Type, int64(len(values)))
	for i, v := range values {
		a.Set([]int64{int64(i)}, v)
	}
	return a
}

func randomValues(count int, t tensor.DType, n int) [][]cputest.Value {
	rng := cputest.Rand()
	operands := make([][]cputest.Value, count)
	for i := range operands {
		for range n {
			operands[i] = append(operands[i], cputest.RandomValue(rng, t))
		}
	}
	return operands
}

// checkConvert converts the first n values for each n in counts, in place too where the sizes allow.
func checkConvert(t *testing.T, to tensor.DType, values []cputest.Value, counts ...int) {
	from, want := values[0].Type, make([]cputest.Value, len(values))
	for i, v := range values {
		want[i] = v.To(to)
	}
	wanted := func(index []int64) cputest.Value { return want[index[0]] }
	vec.EachImplementation(t, func(t *testing.T) {
		for _, n := range counts {
			src, dst := run(values[:n]), cputest.Dense(to, int64(n))
			vec.Convert(to, dst.Data, from, src.Data, n)
			dst.Check(t, nil, wanted, src.Array)
			if to.Size() == from.Size() {
				vec.Convert(to, src.Data, from, src.Data, n)
				src.Type = to
				src.Check(t, nil, wanted)
			}
		}
	})
}

func TestConvertEveryPair(t *testing.T) {
	for _, from := range tensor.DTypes {
		values := randomValues(1, from, slices.Max(lengths))[0]
		for _, to := range tensor.DTypes {
			checkConvert(t, to, values, lengths...)
		}
	}
}

// TestEveryHalf widens all 65,536 values. For each it then narrows the value itself, the tie above it
// and the tie's two neighbours, from float32 and from float64, where the neighbours are too close
// for float32 to tell from the tie.
func TestEveryHalf(t *testing.T) {
	const count = 1 << 16
	for _, half := range []tensor.DType{tensor.Float16, tensor.BFloat16} {
		var all, wantNarrow []uint16
		var singles []float32
		var doubles []float64
		for bits := range count {
			all = append(all, uint16(bits))
			x := cputest.Value{Type: half, Bits: uint64(bits)}.Float()
			if math.IsNaN(x) || math.IsInf(x, 0) {
				continue
			}
			gap := cputest.Value{Type: half, Bits: uint64(bits + 1)}.Float() - x
			if math.IsInf(gap, 0) {
				gap = x - cputest.Value{Type: half, Bits: uint64(bits - 1)}.Float()
			}
			tie, single := x+gap/2, float32(x+gap/2)
			doubles = append(doubles, x, math.Nextafter(tie, 0), tie, math.Nextafter(tie, 2*tie))
			singles = append(singles, float32(x), math.Nextafter32(single, 0), single, math.Nextafter32(single, 2*single))
			wantNarrow = append(wantNarrow, uint16(bits), uint16(bits), uint16(bits+bits&1), uint16(bits+1))
		}
		vec.EachImplementation(t, func(t *testing.T) {
			for bits, got := range converted[float64](tensor.Float64, half, all) {
				if want := (cputest.Value{Type: half, Bits: uint64(bits)}); !cputest.Float(got).Same(cputest.Float(want.Float())) {
					t.Fatalf("%s %#x widens to %g, want %g", half, bits, got, want.Float())
				}
			}
			fromSingle, fromDouble := converted[uint16](half, tensor.Float32, singles), converted[uint16](half, tensor.Float64, doubles)
			for i, want := range wantNarrow {
				if fromSingle[i] != want || fromDouble[i] != want {
					t.Fatalf("%x and %x narrow to %s %#x and %#x, want %#x", singles[i], doubles[i], half, fromSingle[i], fromDouble[i], want)
				}
			}
		})
	}
}

func converted[D, S any](to, from tensor.DType, src []S) []D {
	dst := make([]D, len(src))
	vec.Convert(to, unsafe.Pointer(&dst[0]), from, unsafe.Pointer(&src[0]), len(src))
	return dst
}

func TestNaNWithLowPayloadStaysNaN(t *testing.T) {
	for _, nan := range []cputest.Value{
		{Type: tensor.Float32, Bits: 0x7f800001}, {Type: tensor.Float32, Bits: math.MaxUint32},
		{Type: tensor.Float64, Bits: 0x7ff0000000000001}, {Type: tensor.Float64, Bits: math.MaxUint64},
	} {
		for _, to := range tensor.DTypes {
			checkConvert(t, to, slices.Repeat([]cputest.Value{nan}, 17), 17)
		}
	}
}

func TestIntegersBesideTiesRoundOnce(t *testing.T) {
	for _, from := range []tensor.DType{tensor.Int32, tensor.Int64} {
		var values []cputest.Value
		for shift := range 8 * from.Size() {
			for _, tie := range []int64{0x101, 0x103, 0x801, 0x1000001, 0x1000003} {
				for _, n := range []int64{tie<<shift - 1, tie << shift, tie<<shift + 1} {
					values = append(values, cputest.Integer(from, n), cputest.Integer(from, -n))
				}
			}
		}
		for _, to := range []tensor.DType{tensor.Float16, tensor.BFloat16, tensor.Float32} {
			checkConvert(t, to, values, len(values))
		}
	}
}

// checkTernary applies primitive to the first n operands for each of lengths, writing over the first.
func checkTernary[T vec.Number](
	t *testing.T, operands [][]cputest.Value, primitive func(dst, a, b, c []T), reference func(a, b, c cputest.Value) cputest.Value,
) {
	vec.EachImplementation(t, func(t *testing.T) {
		for _, n := range lengths {
			a, b, c := run(operands[0][:n]), run(operands[1][:n]), run(operands[2][:n])
			primitive(vec.View[T](a.Data, n), vec.View[T](a.Data, n), vec.View[T](b.Data, n), vec.View[T](c.Data, n))
			a.Check(t, nil, func(i []int64) cputest.Value { return reference(operands[0][i[0]], b.Get(i), c.Get(i)) })
		}
	})
}

func checkAddAndMul[T vec.Number](t *testing.T) {
	operands := randomValues(3, vec.TypeOf[T](), slices.Max(lengths))
	checkTernary(t, operands, func(dst, a, b, _ []T) { vec.Add(dst, a, b) },
		func(a, b, _ cputest.Value) cputest.Value { return cputest.Add(a, b) })
	checkTernary(t, operands, func(dst, a, b, _ []T) { vec.Mul(dst, a, b) },
		func(a, b, _ cputest.Value) cputest.Value { return cputest.Mul(a, b) })
}

func checkMultiplyAdds[T vec.Float](t *testing.T) {
	operands := randomValues(3, vec.TypeOf[T](), slices.Max(lengths))
	checkTernary(t, operands, vec.FMA[T], cputest.FMA)
	checkTernary(t, operands, vec.MulAdd[T],
		func(a, b, c cputest.Value) cputest.Value { return cputest.Add(cputest.Mul(a, b), c) })
}

func TestArithmetic(t *testing.T) {
	checkAddAndMul[uint8](t)
	checkAddAndMul[int32](t)
	checkAddAndMul[int64](t)
	checkAddAndMul[float32](t)
	checkAddAndMul[float64](t)
	checkMultiplyAdds[float32](t)
	checkMultiplyAdds[float64](t)
}

// Each product is a tie in float32, and each addend too small for float64 to notice.
func TestFMADoesNotRoundTwice(t *testing.T) {
	operands := make([][]cputest.Value, 3)
	for i := range slices.Max(lengths) {
		sign := func(bit int) float64 { return float64(1 - i>>bit&1*2) }
		for j, x := range []float64{sign(0) * float64(4097+i/4*2), 4097, sign(1) * 0x1p-60} {
			operands[j] = append(operands[j], cputest.Float(x).To(tensor.Float32))
		}
	}
	checkTernary(t, operands, vec.FMA[float32], cputest.FMA)
}

func TestPackedMix(t *testing.T) {
	mix := vec.Mix{Weights: [3]uint32{100000, 300000, 124288}, Bias: 1 << 18, Shift: 19}
	rng := cputest.Rand()
	vec.EachImplementation(t, func(t *testing.T) {
		for _, step := range []int{3, 4} {
			for n := 1; n < 40; n++ {
				pixels := make([]uint8, (n-1)*step+3)
				for i := range pixels {
					pixels[i] = uint8(rng.Uint32())
				}
				dst := cputest.Dense(tensor.Uint8, int64(n))
				mix.Packed(vec.View[uint8](dst.Data, n), pixels, step)
				dst.Check(t, nil, func(i []int64) cputest.Value {
					p := pixels[int(i[0])*step:]
					return cputest.Integer(tensor.Uint8, (100000*int64(p[0])+300000*int64(p[1])+124288*int64(p[2])+1<<18)>>19)
				})
			}
		}
	})
}
