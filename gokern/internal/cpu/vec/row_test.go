package vec_test

import (
	"math"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

func checkMax[T vec.Float](t *testing.T) {
	for n := 1; n < 75; n++ {
		a := slices.Repeat([]T{T(math.NaN())}, n+1)
		a[n] = 9
		if got := vec.Max(a[:n]); !math.IsInf(float64(got), -1) {
			t.Fatalf("the greatest of %d NaN is %g", n, got)
		}
		for place := range n { // the values rise, with NaN after them
			a[place] = T(place - 100)
			if got := vec.Max(a[:n]); got != a[place] {
				t.Fatalf("the greatest of %v is %g", a[:n], got)
			}
		}
	}
}

func checkMoments[T vec.Float](t *testing.T) {
	for _, n := range lengths {
		a := make([]T, n+1)
		for i := range a {
			a[i] = T(40001 + i)
		}
		// The last sum needs more bits than float32 has.
		if sum, squares := vec.Moments(a[:n], 40000); sum != float64(n*(n+1)/2) || squares != float64(n*(n+1)*(2*n+1)/6) {
			t.Fatalf("1 to %d give %g and %g", n, sum, squares)
		}
	}
}

func TestReductions(t *testing.T) {
	vec.EachImplementation(t, func(t *testing.T) {
		checkMax[float32](t)
		checkMax[float64](t)
		checkMoments[float32](t)
		checkMoments[float64](t)
		if sum, _ := vec.Moments(slices.Repeat([]float64{1, 0x1p60, 1, -0x1p60, 1}, 9), 0); sum != 27 {
			t.Fatalf("a sum of float64 lost its small terms: got %g, want 27", sum)
		}
	})
}

func checkAffine[T vec.Float](t *testing.T) {
	checkTernary(t, randomValues(3, vec.TypeOf[T](), slices.Max(lengths)),
		func(dst, a, _, _ []T) { vec.Affine(dst, a, 0.1, -1.7, 0.3) },
		func(a, _, _ cputest.Value) cputest.Value {
			shifted := cputest.Add(a.To(tensor.Float64), cputest.Float(-0.1))
			return cputest.Add(cputest.Mul(shifted, cputest.Float(-1.7)), cputest.Float(0.3)).To(a.Type)
		})
}

func TestAffine(t *testing.T) {
	checkAffine[float32](t)
	checkAffine[float64](t)
}
