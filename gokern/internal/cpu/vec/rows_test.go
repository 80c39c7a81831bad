package vec_test

import (
	"math"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu/vec"
)

func checkRows[T vec.Float](t *testing.T) {
	const rows = 3
	shifts, factors, offsets := []float64{1, -2, 3}, []float64{4, 5, -6}, []float64{7, -8, 9}
	for _, cols := range lengths {
		a, most, sums, squares := smallIntegers[T](rows*cols+1), make([]float64, rows), make([]float64, rows), make([]float64, rows)
		got, want := slices.Clone(a), slices.Clone(a)
		vec.AffineRows(got[:rows*cols], a, cols, shifts, factors, offsets)
		vec.MomentsOfRows(sums, squares, a, cols, shifts)
		for row := range rows {
			own := a[row*cols:][:cols]
			vec.Affine(want[row*cols:][:cols], own, shifts[row], factors[row], offsets[row])
			if sum, square := vec.Moments(own, shifts[row]); sums[row] != sum || squares[row] != square {
				t.Fatalf("the moments of %v about %g are %g and %g", own, shifts[row], sums[row], squares[row])
			}
			own[row*(cols-1)/2] = T(math.NaN())
		}
		if !slices.Equal(got, want) {
			t.Fatalf("rows of %d give %v, want %v", cols, got, want)
		}
		vec.MaxOfRows(most, a, cols)
		for row := range rows {
			if own := a[row*cols:][:cols]; most[row] != float64(vec.Max(own)) {
				t.Fatalf("the greatest of %v is %g", own, most[row])
			}
		}
	}
}

func checkWholeRuns[T vec.Float](t *testing.T) {
	for _, n := range lengths {
		a := smallIntegers[T](n + 1)[:n]
		if sum, _ := vec.Moments(a, 0); float64(vec.Sum(a)) != sum {
			t.Fatalf("the sum of %v is %g", a, vec.Sum(a))
		}
		for place := range min(n, 70) {
			a[n-1-place], a[place] = T(-100-place), T(100+place)
			if vec.Greatest(a) != slices.Max(a) || vec.Least(a) != slices.Min(a) {
				t.Fatalf("the extremes of %v are %g and %g", a, vec.Least(a), vec.Greatest(a))
			}
			a[n-1-place] = T(math.NaN())
			if !math.IsNaN(float64(vec.Greatest(a))) || !math.IsNaN(float64(vec.Least(a))) {
				t.Fatalf("an extreme of %v is not NaN", a)
			}
			a[n-1-place] = 0
		}
	}
}

func TestRows(t *testing.T) {
	vec.EachImplementation(t, func(t *testing.T) {
		checkRows[float32](t)
		checkRows[float64](t)
		checkWholeRuns[float32](t)
		checkWholeRuns[float64](t)
	})
}

func TestLog(t *testing.T) {
	a := []float64{1, 0x1p-1022, math.MaxFloat64, 1 + 0x1p-52, 1 - 0x1p-53, math.Sqrt2, 1 / math.Sqrt2}
	for x := 0.25; x < 1e6; x *= 1.001 {
		a = append(a, x)
	}
	vec.EachImplementation(t, func(t *testing.T) {
		got := make([]float64, len(a))
		vec.Log(got, a)
		for i, x := range a {
			if want := math.Log(x); !(math.Abs(got[i]-want) <= 0x1p-51*math.Abs(want)) {
				t.Fatalf("log(%g) is %g, want %g", x, got[i], want)
			}
		}
		others := []float64{0, -1, 0x1p-1030, math.Inf(1), math.NaN()}
		if vec.Log(others, others); slices.ContainsFunc(others, func(x float64) bool { return !math.IsNaN(x) }) {
			t.Fatalf("got %v, want only NaN", others)
		}
	})
}
