package rows

import (
	"math"

	"gokern/gokern/internal/cpu/vec"
)

// rowMoments describes count values by the sum of their squared distances from origin + offset. That
// point is zero for the RMS norm, and otherwise their mean, kept in two parts because rounding a
// large mean would swamp the distances.
type rowMoments struct{ count, origin, offset, squares float64 }

func momentsOf[T vec.Float](values []T, centre bool) rowMoments {
	count := float64(len(values))
	sum, squares := vec.Moments(values, 0)
	if !centre {
		return rowMoments{count: count, squares: squares}
	}
	origin := sum / count
	sum, squares = vec.Moments(values, origin)
	return centred(count, origin, sum, squares)
}

// centred takes the sums of the distances from origin, and of their squares.
func centred(count, origin, sum, squares float64) rowMoments {
	offset := sum / count
	return rowMoments{count, origin, offset, max(squares-sum*offset, 0)}
}

// gap returns how far right's point lies above m's.
func (m rowMoments) gap(right rowMoments) float64 {
	return (right.origin - m.origin) + (right.offset - m.offset)
}

// merged is the pairwise update of Chan, Golub and LeVeque.
func (m rowMoments) merged(right rowMoments) rowMoments {
	count, gap := m.count+right.count, m.gap(right)
	step := gap * (right.count / count)
	return rowMoments{count, m.origin, m.offset + step, m.squares + right.squares + gap*step*m.count}
}

// normaliser takes a row's x to (x - origin)*factor + offset.
type normaliser struct{ origin, factor, offset float64 }

func (m rowMoments) normaliser(eps float64, centre bool) normaliser {
	factor := 1 / math.Sqrt(m.squares/m.count+eps)
	if !centre {
		// Without a mean the last term must be -0, which changes nothing even if factor is infinite.
		return normaliser{m.origin, factor, math.Copysign(0, -1)}
	}
	return normaliser{m.origin, factor, -m.offset * factor}
}
