package cputest

import (
	"math"
	"math/big"
	"math/rand/v2"

	"gokern/gokern/internal/tensor"
)

// Value is one element: its type, and its bits extended with zeros.
type Value struct {
	Type tensor.DType
	Bits uint64
}

// format is a binary floating-point format, by the widths of its fields.
type format struct{ exponent, fraction int }

var formats = [...]format{
	tensor.Float16: {5, 10}, tensor.BFloat16: {8, 7}, tensor.Float32: {8, 23}, tensor.Float64: {11, 52},
}

func (f format) infinity() uint64 { return (1<<f.exponent - 1) << f.fraction }

func (f format) sign() uint64 { return 1 << (f.exponent + f.fraction) }

// least is the exponent of the smallest subnormal.
func (f format) least() int { return 2 - 1<<(f.exponent-1) - f.fraction }

// Integer returns n wrapped into the integer type t.
func Integer(t tensor.DType, n int64) Value {
	return Value{t, uint64(n) & (math.MaxUint64 >> (64 - 8*t.Size()))}
}

// Float returns the float64 x.
func Float(x float64) Value { return Value{tensor.Float64, math.Float64bits(x)} }

// Int returns the value of an integer.
func (v Value) Int() int64 {
	if v.Type == tensor.Int32 {
		return int64(int32(v.Bits))
	}
	return int64(v.Bits)
}

// Float returns the value of a float.
func (v Value) Float() float64 {
	f := formats[v.Type]
	var x float64
	switch magnitude := v.Bits &^ f.sign(); {
	case magnitude > f.infinity():
		return math.NaN()
	case magnitude == f.infinity():
		x = math.Inf(1)
	default:
		binade := max(magnitude>>f.fraction, 1) - 1
		x = math.Ldexp(float64(magnitude-binade<<f.fraction), f.least()+int(binade))
	}
	if v.Bits&f.sign() != 0 {
		return -x
	}
	return x
}

func (v Value) isNaN() bool { return v.Type.IsFloat() && math.IsNaN(v.Float()) }

// Same reports whether v and w have the same bits, or are both NaN.
func (v Value) Same(w Value) bool { return v == w || v.isNaN() && w.isNaN() }

// To converts v by the rules of astype.
func (v Value) To(t tensor.DType) Value {
	switch {
	case t == v.Type:
		return v
	case v.Type.IsFloat() && v.isNaN():
		if t.IsFloat() {
			return Value{t, formats[t].infinity() | 1}
		}
		return Value{t, 0}
	case v.Type.IsFloat():
		return round(t, big.NewFloat(v.Float()))
	case t.IsFloat():
		return round(t, new(big.Float).SetInt64(v.Int()))
	}
	return Integer(t, v.Int())
}

// Add returns a + b, which are of one type.
func Add(a, b Value) Value {
	if !a.Type.IsFloat() {
		return Integer(a.Type, a.Int()+b.Int())
	}
	return FMA(a, Float(1), b)
}

// Mul returns a * b, which are of one type.
func Mul(a, b Value) Value {
	if !a.Type.IsFloat() {
		return Integer(a.Type, a.Int()*b.Int())
	}
	return FMA(a, b, Float(math.Copysign(0, -1)))
}

// FMA returns the exact a*b + c of floats, rounded to a's type.
func FMA(a, b, c Value) Value {
	x, y, z := a.Float(), b.Float(), c.Float()
	for _, operand := range [...]float64{x, y, z} {
		if math.IsNaN(operand) || math.IsInf(operand, 0) {
			return Float(math.FMA(x, y, z)).To(a.Type)
		}
	}
	const exact = 4096 // more bits than lie between any product of float64 and any addend
	sum := new(big.Float).SetPrec(exact).Mul(big.NewFloat(x), big.NewFloat(y))
	return round(a.Type, sum.Add(sum, big.NewFloat(z)))
}

// round returns the value of type t nearest to x, or the even one of two.
func round(t tensor.DType, x *big.Float) Value {
	if !t.IsFloat() {
		least, most := int64(-1)<<(8*t.Size()-1), ^(int64(-1) << (8*t.Size() - 1))
		if t == tensor.Uint8 {
			least, most = 0, math.MaxUint8
		}
		return Integer(t, min(max(nearest(x), least), most))
	}
	f := formats[t]
	var bits uint64
	if x.IsInf() || x.MantExp(nil) > 1<<(f.exponent-1) {
		bits = f.infinity()
	} else if x.Sign() != 0 {
		ulp := max(x.MantExp(nil)-1-f.fraction, f.least())
		units := new(big.Float).SetMantExp(x, -ulp)
		bits = uint64(ulp-f.least())<<f.fraction + uint64(nearest(units.Abs(units)))
	}
	if x.Signbit() {
		bits |= f.sign()
	}
	return Value{t, bits}
}

// nearest rounds x to nearest even, saturating.
func nearest(x *big.Float) int64 {
	whole, _ := x.Int64()
	if whole == math.MaxInt64 || whole == math.MinInt64 {
		return whole
	}
	rest := new(big.Float).Sub(x, new(big.Float).SetInt64(whole))
	if side := rest.Abs(rest).Cmp(big.NewFloat(0.5)); side > 0 || side == 0 && whole%2 != 0 {
		whole += int64(x.Sign())
	}
	return whole
}

var specials = []float64{
	0, math.Copysign(0, -1), 1, -1, 0.5, 1.5, 254.5, 255, 255.5, 256, 65504, 65520, 0x1p-24, 0x1p-25, 0x1p-149,
	0x1p31, -0x1p31, 0x1p31 - 0.5, 0x1p63, -0x1p63, math.MaxFloat32, math.Inf(1), math.Inf(-1), math.NaN(),
}

// RandomValue returns a value of type t: any bits, a special value, a near tie for a narrower type,
// or one of ordinary size.
func RandomValue(rng *rand.Rand, t tensor.DType) Value {
	width := 8 * int(t.Size())
	v := Value{t, rng.Uint64() >> (64 - width)}
	switch kind := rng.IntN(8); {
	case kind == 0:
	case kind == 1:
		v = Float(specials[rng.IntN(len(specials))]).To(t)
	case !t.IsFloat():
		v = Integer(t, rng.Int64N(1<<13)-1<<12)
		v.Bits <<= rng.IntN(width) * (kind & 1)
		v = Integer(t, int64(v.Bits)+rng.Int64N(3)-1)
	default:
		f := formats[t]
		exponent := uint64(1<<(f.exponent-1) + rng.IntN(16) - 8)
		v.Bits = v.Bits&^f.infinity() | exponent<<f.fraction
		if kind&1 == 1 {
			v.Bits = v.Bits&^(1<<rng.IntN(f.fraction)-1) + rng.Uint64N(3) - 1
		}
	}
	return v
}
