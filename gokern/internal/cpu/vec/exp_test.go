package vec_test

import (
	"math"
	"slices"
	"testing"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

func TestExponentialsOfFloat32(t *testing.T) {
	// A sweep through every result that is neither zero nor infinite, then values of all kinds.
	var a, b []float32
	for x := -110.0; x < 95; x += 0.0037 {
		a, b = append(a, float32(x)), append(b, float32(math.Sin(x)))
	}
	random := randomValues(2, tensor.Float32, 5000)
	for i, v := range random[0] {
		a, b = append(a, float32(v.Float())), append(b, float32(random[1][i].Float()))
	}
	for name, f := range map[string]struct {
		run  func(dst, a, b []float32)
		want func(a, b float64) float64
	}{
		"exp":            {func(dst, a, _ []float32) { vec.Exp(dst, a) }, func(a, _ float64) float64 { return math.Exp(a) }},
		"gelu":           {func(dst, a, _ []float32) { vec.Gelu(dst, a, nil) }, func(a, _ float64) float64 { return cputest.Gelu(a) }},
		"gelu tanh":      {func(dst, a, _ []float32) { vec.GeluTanh(dst, a, nil) }, func(a, _ float64) float64 { return cputest.GeluTanh(a) }},
		"bias gelu":      {vec.Gelu[float32], func(a, b float64) float64 { return cputest.Gelu(a + b) }},
		"bias gelu tanh": {vec.GeluTanh[float32], func(a, b float64) float64 { return cputest.GeluTanh(a + b) }},
		"silu mul":       {vec.SiluMul[float32], func(a, b float64) float64 { return cputest.Silu(a) * b }},
	} {
		vec.EachImplementation(t, func(t *testing.T) {
			all, alone := make([]float32, len(a)), make([]float32, 2)
			f.run(all, a, b)
			for i, x := range all {
				got, want := single(x), f.want(float64(a[i]), float64(b[i]))
				if !got.Near(want, 0.6*cputest.Ulp(tensor.Float32, want)) {
					t.Fatalf("%s of %g and %g is %g, want %g", name, a[i], b[i], x, want)
				}
				if f.run(alone[:1], a[i:], b[i:]); !got.Same(single(alone[0])) || alone[1] != 0 {
					t.Fatalf("%s of %g and %g is %g in a vector, and leaves %g alone", name, a[i], b[i], x, alone)
				}
			}
		})
	}
}

func TestExpOfFloat64(t *testing.T) {
	a := []float64{math.Inf(-1), math.Inf(1), math.NaN(), 0, -1e300, 1e300, 710}
	for x := -750.0; x < 709; x += 0.037 {
		a = append(a, x)
	}
	vec.EachImplementation(t, func(t *testing.T) {
		all, alone := make([]float64, len(a)), make([]float64, 2)
		vec.Exp(all, a)
		for i, x := range a {
			got, want := cputest.Float(all[i]), math.Exp(x)
			if vec.Exp(alone[:1], a[i:]); !got.Near(want, 2*cputest.Ulp(tensor.Float64, want)) || !got.Same(cputest.Float(alone[0])) || alone[1] != 0 {
				t.Fatalf("exp(%g) is %g in a vector and leaves %g alone, want %g", x, all[i], alone, want)
			}
		}
	})
}

func TestActivationsOfFloat64(t *testing.T) {
	a := []float64{math.Inf(-1), math.Inf(1), math.NaN(), 0, -1e300, 1e300, 1e-300}
	for x := -45.0; x < 45; x += 0.0173 {
		a = append(a, x)
	}
	zeros, twos := make([]float64, len(a)), slices.Repeat([]float64{2}, len(a))
	for name, f := range map[string]struct {
		run  func(dst []float64)
		want func(x float64) float64
	}{
		"gelu":           {func(dst []float64) { vec.Gelu(dst, a, nil) }, cputest.Gelu},
		"gelu tanh":      {func(dst []float64) { vec.GeluTanh(dst, a, nil) }, cputest.GeluTanh},
		"bias gelu":      {func(dst []float64) { vec.Gelu(dst, a, zeros) }, cputest.Gelu},
		"bias gelu tanh": {func(dst []float64) { vec.GeluTanh(dst, a, zeros) }, cputest.GeluTanh},
		"silu mul":       {func(dst []float64) { vec.SiluMul(dst, a, twos) }, func(x float64) float64 { return 2 * cputest.Silu(x) }},
	} {
		vec.EachImplementation(t, func(t *testing.T) {
			got := make([]float64, len(a))
			f.run(got)
			for i, x := range a {
				// In the negative tail, the reference's own exponential magnifies the rounding of its argument.
				want := f.want(x)
				ulps := 6 + 4*min(math.Abs(math.Log(math.Abs(want/x))), 750)
				if math.IsNaN(ulps) {
					ulps = 0
				}
				if !cputest.Float(got[i]).Near(want, max(ulps*cputest.Ulp(tensor.Float64, want), 1e-305)) {
					t.Fatalf("%s of %g is %g, want %g", name, x, got[i], want)
				}
			}
		})
	}
}

func single(x float32) cputest.Value {
	return cputest.Value{Type: tensor.Float32, Bits: uint64(math.Float32bits(x))}
}
