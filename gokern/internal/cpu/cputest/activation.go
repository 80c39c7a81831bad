package cputest

import "math"

// Gelu returns x·Φ(x).
func Gelu(x float64) float64 {
	if x > -1 {
		return x * ((1 + math.Erf(x/math.Sqrt2)) / 2)
	}
	return x * (math.Erfc(-x/math.Sqrt2) / 2)
}

// GeluTanh returns the tanh approximation of [Gelu].
func GeluTanh(x float64) float64 {
	return x * logistic(2*math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x))
}

// Silu returns x times its logistic function.
func Silu(x float64) float64 { return x * logistic(x) }

// logistic returns (1 + tanh(x/2))/2, rewritten for negative x, where the sum would cancel.
func logistic(x float64) float64 {
	upper := (1 + math.Tanh(math.Abs(x)/2)) / 2
	if x < 0 {
		return upper * math.Exp(x)
	}
	return upper
}
