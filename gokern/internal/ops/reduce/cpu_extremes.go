package reduce

import (
	"math"

	"gokern/gokern/internal/cpu/vec"
)

func isNaN[T vec.Number](value T) bool { return math.IsNaN(float64(value)) }

// mayHoldZeroOrNaN counts a tiny value as zero.
func mayHoldZeroOrNaN[T vec.Number](values, spare []T) bool {
	vec.Mul(spare[:len(values)], values, values)
	least := vec.Least(spare[:len(values)])
	return least == 0 || isNaN(least)
}

// extreme returns the place of the first NaN, or else of the first of the greatest or least values.
func extreme[T vec.Number](values []T, least bool) int {
	at, best := 0, values[0]
	for i, value := range values {
		if (least && value >= best) || (!least && value <= best) {
			continue
		}
		if isNaN(value) {
			return i
		}
		at, best = i, value
	}
	return at
}

// beats reports whether [extreme] would choose a over b.
func (a partial[T]) beats(b partial[T], least bool) bool {
	switch {
	case a.value < b.value:
		return least
	case a.value > b.value:
		return !least
	case isNaN(a.value) != isNaN(b.value):
		return isNaN(a.value)
	}
	return a.index < b.index
}
