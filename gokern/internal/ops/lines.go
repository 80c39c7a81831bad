package ops

import "gokern/gokern/internal/tensor"

// This file says how a batch of matrices, a view's last two axes, lies for wide loads and the copy engine.

const (
	// MaxCoordinate bounds a place in a [TensorMap], with room for a tile beyond it.
	MaxCoordinate = 1<<31 - 1024
	maxStride     = 1<<40 - Alignment
)

// Corners returns the view of each matrix's first element.
func Corners(v View) View {
	batch := v.Rank() - 2
	return v.With(tensor.Layout{Type: v.Type, Shape: v.Shape[:batch:batch], Strides: v.Strides[:batch:batch]})
}

// InRuns reports whether each row of a view starts on, and is consecutive in, aligned runs of that many elements.
func InRuns(v View, run int64) bool {
	bytes, inner := run*v.Type.Size(), v.Rank()-1
	return (v.Shape[inner] == 1 || v.Strides[inner] == v.Type.Size()) && v.Phase%bytes == 0 &&
		v.Without(inner).StridesDivide(bytes)
}

// InLines reports whether the copy engine can take a view's rows as they are.
func InLines(v View) bool {
	rows, line := v.Shape[v.Rank()-2], v.Strides[v.Rank()-2]
	if !InRuns(v, Alignment/v.Type.Size()) || (rows > 1 && (line <= 0 || line > maxStride)) {
		return false
	}
	unit, layers := LayersOf(v)
	first := Corners(v)
	lo, _ := first.Extent()
	return lo == 0 && unit <= maxStride && layers <= MaxCoordinate
}

// InWholeRuns reports whether a view is [InLines], and its rows end where a run does. Only then can runs be stored.
func InWholeRuns(v View) bool { return InLines(v) && v.Shape[v.Rank()-1]*v.Type.Size()%Alignment == 0 }

// LayersOf returns a view's batch as one axis, on which every matrix starts: its stride in bytes, and its length.
func LayersOf(v View) (unit, layers int64) {
	first := Corners(v)
	for axis, size := range first.Shape {
		for other := first.Strides[axis] * Bit(size > 1); other != 0; {
			unit, other = other, unit%other
		}
	}
	if unit == 0 {
		return Alignment, 1
	}
	_, hi := first.Extent()
	return unit, (hi-v.Type.Size())/unit + 1
}

// MapOf returns the map of a view that is [InLines]. Its third axis is that of [LayersOf].
func MapOf(v View, boxColumns, boxRows int64) TensorMap {
	rows, columns, line := v.Shape[v.Rank()-2], v.Shape[v.Rank()-1], v.Strides[v.Rank()-2]
	if rows == 1 {
		line = RoundUp(columns*v.Type.Size(), Alignment)
	}
	unit, layers := LayersOf(v)
	if layers == 1 {
		unit = min(line*rows, maxStride)
	}
	return TensorMap{Start: v, Shape: [3]int64{columns, rows, layers}, Strides: [2]int64{line, unit}, Box: [2]int64{boxColumns, boxRows}}
}

// InLayers returns a view whose batch strides, counted in elements, are steps along the third axis of its map.
func InLayers(v View) View {
	unit, _ := LayersOf(v)
	v.Layout = v.Clone()
	for axis := range v.Rank() - 2 {
		v.Strides[axis] = v.Strides[axis] / unit * v.Type.Size()
	}
	return v
}

// Matrix appends a Matrix: the first of a view's batch.
func (p *Params) Matrix(v View) *Params {
	return p.Address(v).Int(v.Strides[v.Rank()-2]/v.Type.Size(), v.Strides[v.Rank()-1]/v.Type.Size())
}

// RoundUp returns the least multiple of step that is not below n.
func RoundUp(n, step int64) int64 { return CeilDiv(n, step) * step }
