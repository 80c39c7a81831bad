package loss

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Each function here gives back a view that is not present as it is.

// slice returns a part of the first axis.
func slice(v ops.View, lo, hi int64) ops.View {
	if v.Present() {
		v = v.Moved(lo * v.Strides[0]).With(v.Clone())
		v.Shape[0] = hi - lo
	}
	return v
}

func transpose(v ops.View) ops.View {
	v.Layout = v.Clone()
	slices.Reverse(v.Shape)
	slices.Reverse(v.Strides)
	return v
}

// flat returns a view with so many leading axes as one, and whether its strides allow that.
func flat(v ops.View, lead int) (ops.View, bool) {
	if !v.Present() {
		return v, true
	}
	count, stride := int64(1), int64(0)
	for axis := lead - 1; axis >= 0; axis-- {
		if count == 1 {
			stride = v.Strides[axis]
		} else if v.Shape[axis] > 1 && v.Strides[axis] != count*stride && v.Count() > 0 {
			return v, false
		}
		count *= v.Shape[axis]
	}
	return v.With(tensor.Layout{Type: v.Type, Shape: append(tensor.Shape{count}, v.Shape[lead:]...), Strides: append([]int64{stride}, v.Strides[lead:]...)}), true
}

// flatInput returns that view, of a copy if need be.
func flatInput(e backEnd, v ops.View, lead int) ops.View {
	joined, ok := flat(v, lead)
	if !ok {
		dense := e.scratch(v.Type, v.Shape...)
		e.copy(dense, v)
		joined, _ = flat(dense, lead)
	}
	return joined
}

// flatOutput returns that view, of scratch if need be, and the step that then moves the result to its place.
func flatOutput(e backEnd, v ops.View, lead int) (joined ops.View, keep func()) {
	if joined, ok := flat(v, lead); ok {
		return joined, func() {}
	}
	dense := e.scratch(v.Type, v.Shape...)
	joined, _ = flat(dense, lead)
	return joined, func() { e.copy(v, dense) }
}
