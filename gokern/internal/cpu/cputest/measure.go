package cputest

import (
	"math"
	"testing"

	"gokern/gokern/internal/tensor"
)

// Ulp returns the gap between the values of the float type t around x.
func Ulp(t tensor.DType, x float64) float64 {
	f := formats[t]
	if x == 0 {
		return math.Ldexp(1, f.least())
	}
	return math.Ldexp(1, max(math.Ilogb(x)-f.fraction, f.least()))
}

// Near reports whether the float v is within tolerance of want, or is the same once want is rounded
// to v's type. NaN and infinity are near only in the second way.
func (v Value) Near(want, tolerance float64) bool {
	if gap := math.Abs(v.Float() - want); gap <= tolerance && !math.IsInf(gap, 0) {
		return true
	}
	return v.Same(Float(want).To(v.Type))
}

// CheckNear is [Array.Check] for floats that need only be [Value.Near] what want says.
func (a Array) CheckNear(t testing.TB, err error, want func(index []int64) (value, tolerance float64)) {
	t.Helper()
	a.Check(t, err, func(index []int64) Value {
		got := a.Get(index)
		if value, tolerance := want(index); !got.Near(value, tolerance) {
			t.Fatalf("%v: at %v got %g, want %g within %g", a.Array, index, got.Float(), value, tolerance)
		}
		return got
	})
}
