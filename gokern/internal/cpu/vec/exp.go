package vec

import "math"

// Exp sets dst[i] = exp(a[i]).
//
// It and the activations compute in float64 and round once. A float32 result is within 0.6 units in
// the last place, however small it is.
func Exp[T Float](dst, a []T) {
	approximate(simd.exp[TypeOf[T]()], dst, a, math.Exp)
}

// Log sets dst[i] = log(a[i]), to about a unit in the last place. Anything but a positive normal number gives NaN.
func Log(dst, a []float64) {
	approximate(simd.log, dst, a, func(x float64) float64 {
		if x < 0x1p-1022 || x > math.MaxFloat64 {
			return math.NaN()
		}
		return math.Log(x)
	})
}

// Gelu sets dst[i] = x·Φ(x), where x is a[i], plus bias[i] unless bias is nil, and Φ is the normal
// distribution function. As in torch, -Inf gives NaN.
func Gelu[T Float](dst, a, bias []T) {
	activate(simd.gelu[TypeOf[T]()], simd.biasGelu[TypeOf[T]()], dst, a, bias, func(x float64) float64 {
		return x / 2 * math.Erfc(-x/math.Sqrt2)
	})
}

// GeluTanh is [Gelu] with (1 + tanh(u))/2 for Φ(x), where u = √(2/π)·(x + 0.044715x³).
func GeluTanh[T Float](dst, a, bias []T) {
	activate(simd.geluTanh[TypeOf[T]()], simd.biasGeluTanh[TypeOf[T]()], dst, a, bias, func(x float64) float64 {
		// This is the same function, without the cancellation of 1 + tanh(u) in the negative tail.
		return x / (1 + math.Exp(-2*math.Sqrt2/math.SqrtPi*x*(1+0.044715*x*x)))
	})
}

// SiluMul sets dst[i] = gate[i] / (1 + exp(-gate[i])) * up[i]. As in torch, a gate of -Inf gives NaN.
func SiluMul[T Float](dst, gate, up []T) {
	approximate2(simd.siluMul[TypeOf[T]()], dst, gate, up, func(g, u float64) float64 { return g / (1 + math.Exp(-g)) * u })
}

func activate[T Float](plain unaryRoutine, biased binaryRoutine, dst, a, bias []T, f func(float64) float64) {
	if bias == nil {
		approximate(plain, dst, a, f)
		return
	}
	approximate2(biased, dst, a, bias, func(x, b float64) float64 { return f(x + b) })
}

// approximate applies routine, or f if there is none.
func approximate[T Float](routine unaryRoutine, dst, a []T, f func(float64) float64) {
	a = a[:len(dst)]
	if routine != nil {
		routine(address(dst), address(a), len(dst))
		return
	}
	for i, x := range a {
		dst[i] = T(f(float64(x)))
	}
}

func approximate2[T Float](routine binaryRoutine, dst, a, b []T, f func(x, y float64) float64) {
	a, b = a[:len(dst)], b[:len(dst)]
	for i := bulk2(routine, dst, a, b); i < len(dst); i++ {
		dst[i] = T(f(float64(a[i]), float64(b[i])))
	}
}
