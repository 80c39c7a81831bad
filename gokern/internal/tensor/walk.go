package tensor

import "slices"

// Order returns the axes from outermost to innermost as the layouts, all of one shape, keep them in
// memory. For each pair of axes the first layout that strides along both decides, which is how torch
// lays out the result of an elementwise operation.
func Order(layouts ...Layout) []int {
	order := rowMajor(layouts[0].Rank())
	for i := 1; i < len(order); i++ {
		axis, place := order[i], i
		for j := i - 1; j >= 0; j-- {
			verdict := compareAxes(layouts, axis, order[j])
			if verdict < 0 {
				break
			}
			if verdict > 0 {
				place = j
			}
		}
		copy(order[place+1:i+1], order[place:i])
		order[place] = axis
	}
	return order
}

// compareAxes is positive if a lies outside b, negative if inside, and zero if no layout says.
func compareAxes(layouts []Layout, a, b int) int64 {
	for _, l := range layouts {
		sa, sb := abs(l.Strides[a]), abs(l.Strides[b])
		if l.Shape[a] > 1 && l.Shape[b] > 1 && sa != 0 && sb != 0 && sa != sb {
			return sa - sb
		}
	}
	return 0
}

// Walk is the shortest nest of loops that visits the same index of several arrays together.
// It has at least one axis, and the last is the innermost.
type Walk struct {
	Shape   Shape
	Strides [][]int64 // by array, then by axis; in bytes
	Kept    int       // where the axis given to [WalkKeeping] went
}

// NewWalk orders the axes of the layouts, all of one shape, by [Order], drops those of length one
// and joins neighbours that every layout steps through evenly.
func NewWalk(layouts ...Layout) Walk { return WalkKeeping(-1, layouts...) }

// WalkKeeping is [NewWalk], but the given axis is neither dropped nor joined to another.
func WalkKeeping(keep int, layouts ...Layout) Walk {
	w := Walk{Strides: make([][]int64, len(layouts)), Kept: -1}
	for _, axis := range Order(layouts...) {
		size := layouts[0].Shape[axis]
		if size == 1 && axis != keep {
			continue
		}
		last := len(w.Shape) - 1
		if last >= 0 && axis != keep && last != w.Kept && w.continues(layouts, axis) {
			w.Shape[last] *= size
			for i, l := range layouts {
				w.Strides[i][last] = l.Strides[axis]
			}
			continue
		}
		if axis == keep {
			w.Kept = last + 1
		}
		w.Shape = append(w.Shape, size)
		for i, l := range layouts {
			w.Strides[i] = append(w.Strides[i], l.Strides[axis])
		}
	}
	if len(w.Shape) == 0 {
		w.Shape = Shape{1}
		for i, l := range layouts {
			w.Strides[i] = []int64{l.Type.Size()}
		}
	}
	return w
}

// continues reports whether, in every layout, one step of the walk's last axis is a whole pass of axis.
func (w Walk) continues(layouts []Layout, axis int) bool {
	for i, l := range layouts {
		if w.Inner(i) != l.Strides[axis]*l.Shape[axis] {
			return false
		}
	}
	return true
}

// Rank returns the number of loops.
func (w Walk) Rank() int { return len(w.Shape) }

// Width returns the length of the innermost loop.
func (w Walk) Width() int64 { return w.Shape[len(w.Shape)-1] }

// Inner returns an array's stride in the innermost loop.
func (w Walk) Inner(array int) int64 { return w.Strides[array][len(w.Shape)-1] }

// Sequential reports whether the walk visits an array at consecutive addresses, step bytes apart.
func (w Walk) Sequential(array int, step int64) bool {
	for axis, size := range slices.Backward(w.Shape) {
		if size > 1 && w.Strides[array][axis] != step {
			return false
		}
		step *= size
	}
	return true
}

// WithInnermost returns the walk with the given one of its axes moved inside all the others.
func (w Walk) WithInnermost(axis int) Walk {
	move := func(s []int64) []int64 { return slices.Concat(s[:axis], s[axis+1:], s[axis:axis+1]) }
	moved := Walk{Shape: move(w.Shape), Kept: w.Kept}
	for _, strides := range w.Strides {
		moved.Strides = append(moved.Strides, move(strides))
	}
	if w.Kept == axis {
		moved.Kept = w.Rank() - 1
	} else if w.Kept > axis {
		moved.Kept--
	}
	return moved
}
