package conv

import "gokern/gokern/internal/ops"

// The axes of x and the result. A weight's are in the same order, with its outputs first.
const (
	batchAxis = iota
	channelAxis
	heightAxis
	widthAxis
)

// evenPixels returns how many of an array's pixels lie evenly, which is a row, an image or all, and the bytes between two.
func evenPixels(v *ops.View) (count, step int64) {
	count = 1
	for _, axis := range []int{widthAxis, heightAxis, batchAxis} {
		size, stride := v.Shape[axis], v.Strides[axis]
		if count == 1 {
			step = stride
		} else if size > 1 && stride != count*step {
			break
		}
		count *= size
	}
	return count, step
}

// job is a checked call, always 2-D and batched: 1-D has a height of 1, and unbatched a batch of 1. No length is zero.
// The stride of an axis of length 1 means nothing.
type job struct {
	name   string
	out    ops.View // (n, outputs, p, q)
	x      ops.View // (n, channels, h, w)
	weight ops.View // (outputs, channels / groups, r, s)
	bias   ops.View // (outputs); Type Invalid if absent
	groups int64

	precision ops.Precision

	// By height, then width. The padding is what lies before the first row or column; "same" may have more after.
	stride, padding, dilation [2]int64
}

func (c call) job(name string, out ops.View) job {
	j := job{name: name, out: out, x: c.x.View, weight: c.weight.View, groups: c.groups.Int, precision: ops.PrecisionOf(c.precision, c.x.Type)}
	if c.bias.Kind == ops.Array {
		j.bias = c.bias.View
	}
	if c.channelAxis() == 0 {
		j.out, j.x = j.out.WithAxis(batchAxis), j.x.WithAxis(batchAxis)
	}
	if len(c.moves) == 1 {
		j.out, j.x, j.weight = j.out.WithAxis(heightAxis), j.x.WithAxis(heightAxis), j.weight.WithAxis(heightAxis)
		j.stride[0], j.dilation[0] = 1, 1
	}
	for axis, m := range c.moves {
		i := axis + 2 - len(c.moves)
		j.stride[i], j.padding[i], j.dilation[i] = m.stride.Int, c.padding(axis), m.dilation.Int
	}
	return j
}
