package elementwise

import (
	"math"
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu/vec"
)

// slopeRun is the most slopes that are found at once.
const slopeRun = 512

// slopeRoom is where slopes are found: in float64, so that a result is rounded once.
type slopeRoom struct{ at, slopes, spare [slopeRun]float64 }

var slopeRooms = sync.Pool{New: func() any { return new(slopeRoom) }}

// slopeFunc sets r.slopes to an activation's derivative at x + bias, or at x if bias is nil. As in torch, that at an
// infinity is NaN. That at a finite number is finite.
type slopeFunc[T vec.Float] func(r *slopeRoom, x, bias []T)

// points returns x + bias, and room for as many slopes.
func points[T vec.Float](r *slopeRoom, x, bias []T) (at, slopes []float64) {
	at = r.at[:len(x)]
	for i, value := range x {
		at[i] = float64(value)
		if bias != nil {
			at[i] += float64(bias[i])
		}
	}
	return at, r.slopes[:len(x)]
}

// geluSlope is Φ(t) + t·φ(t). Φ(t) is gelu(t)/t, since that has a vector form and math.Erfc has none.
func geluSlope[T vec.Float](r *slopeRoom, x, bias []T) {
	at, slopes := points(r, x, bias)
	gelu := vec.View[T](unsafe.Pointer(&r.spare), len(at))
	vec.Gelu(gelu, x, bias)
	vec.Mul(slopes, at, at)
	vec.Affine(slopes, slopes, 0, -0.5, 0)
	vec.Exp(slopes, slopes)
	for i, t := range at {
		below := float64(gelu[i]) / t
		if math.Abs(t) < 0x1p-60 {
			below = 0.5
		} else if below > 1 { // the sum of x and bias overflowed T
			below = 1
		}
		slopes[i] = below + t*slopes[i]*(1/(math.Sqrt2*math.SqrtPi))
	}
}

func geluTanhSlope[T vec.Float](r *slopeRoom, x, bias []T) {
	const linear = 2 * math.Sqrt2 / math.SqrtPi
	logisticSlope(r, x, bias, linear, linear*0.044715)
}

func siluSlope[T vec.Float](r *slopeRoom, x, bias []T) { logisticSlope(r, x, bias, 1, 0) }

// logisticSlope is the derivative of t·σ(u), where u = linear·t + cubic·t³. It takes exp(-|u|), which cannot overflow,
// and multiplies the powers of t into that one by one, so that zero never meets infinity.
func logisticSlope[T vec.Float](r *slopeRoom, x, bias []T, linear, cubic float64) {
	at, slopes := points(r, x, bias)
	for i, t := range at {
		slopes[i] = -math.Abs(t * (linear + cubic*t*t))
	}
	vec.Exp(slopes, slopes)
	for i, t := range at {
		upper := 1 / (1 + slopes[i])
		lower := slopes[i] * upper
		bend := upper * lower * t
		slopes[i] = [2]float64{upper, lower}[math.Float64bits(t)>>63] + bend*linear + bend*t*t*(3*cubic)
	}
}
