package vec

import "math"

// Add sets dst[i] = a[i] + b[i]. Integers wrap.
func Add[T Number](dst, a, b []T) {
	a, b = a[:len(dst)], b[:len(dst)]
	for i := bulk2(simd.add[TypeOf[T]()], dst, a, b); i < len(dst); i++ {
		dst[i] = a[i] + b[i]
	}
}

// Mul sets dst[i] = a[i] * b[i]. Integers wrap.
func Mul[T Number](dst, a, b []T) {
	a, b = a[:len(dst)], b[:len(dst)]
	for i := bulk2(simd.mul[TypeOf[T]()], dst, a, b); i < len(dst); i++ {
		dst[i] = a[i] * b[i]
	}
}

// Maximum sets dst[i] to the greater of a[i] and b[i], or to NaN if either is. The sign of a zero is not defined.
func Maximum[T Number](dst, a, b []T) {
	a, b = a[:len(dst)], b[:len(dst)]
	for i := bulk2(simd.maximum[TypeOf[T]()], dst, a, b); i < len(dst); i++ {
		dst[i] = max(a[i], b[i])
	}
}

// Minimum is [Maximum] for the lesser.
func Minimum[T Number](dst, a, b []T) {
	a, b = a[:len(dst)], b[:len(dst)]
	for i := bulk2(simd.minimum[TypeOf[T]()], dst, a, b); i < len(dst); i++ {
		dst[i] = min(a[i], b[i])
	}
}

// MulAdd sets dst[i] = a[i]*b[i] + c[i], rounding the product as well as the sum.
func MulAdd[T Float](dst, a, b, c []T) {
	a, b, c = a[:len(dst)], b[:len(dst)], c[:len(dst)]
	for i := bulk3(simd.mulAdd[TypeOf[T]()], dst, a, b, c); i < len(dst); i++ {
		dst[i] = T(a[i]*b[i]) + c[i] // the conversion forbids the compiler to fuse
	}
}

// FMA sets dst[i] = a[i]*b[i] + c[i], rounded once.
func FMA[T Float](dst, a, b, c []T) {
	a, b, c = a[:len(dst)], b[:len(dst)], c[:len(dst)]
	_, single := any(T(0)).(float32)
	for i := bulk3(simd.fma[TypeOf[T]()], dst, a, b, c); i < len(dst); i++ {
		x, y, z := float64(a[i]), float64(b[i]), float64(c[i])
		if single {
			dst[i] = T(sumToOdd(x*y, z)) // float64 holds a product of two float32 exactly
		} else {
			dst[i] = T(math.FMA(x, y, z))
		}
	}
}

// sumToOdd returns a + b rounded to odd: if the sum is inexact, to the neighbour whose last bit is
// set. Rounding that to a type at least two bits narrower is the same as rounding the exact sum.
func sumToOdd(a, b float64) float64 {
	sum, lost := twoSum(a, b)
	if lost == 0 || math.IsNaN(lost) {
		return sum
	}
	bits := math.Float64bits(sum)
	if (lost < 0) != (sum < 0) {
		bits--
	}
	return math.Float64frombits(bits | 1)
}

// twoSum returns a + b and, by Knuth's method, what its rounding lost: NaN if the sum is not finite.
func twoSum(a, b float64) (sum, lost float64) {
	sum = a + b
	part := sum - a
	return sum, (a - (sum - part)) + (b - part)
}

func bulk2[T Number](routine binaryRoutine, dst, a, b []T) int {
	if routine == nil {
		return 0
	}
	return routine(address(dst), address(a), address(b), len(dst))
}

func bulk3[T Number](routine ternaryRoutine, dst, a, b, c []T) int {
	if routine == nil {
		return 0
	}
	return routine(address(dst), address(a), address(b), address(c), len(dst))
}
