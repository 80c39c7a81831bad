package conv

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

const (
	channelWeights = 1 << 13 // of a block, which stay in the first-level cache or near it
	tinyImage      = 128     // pixels, which leave the runs of planes too short
	stagedChannels = 128     // of such an image, transposed at once
)

// channels computes a depthwise convolution with the channels last: a pixel of the result is a weighted sum of pixels of
// x. If they do not lie so but the images are tiny, it stages each through transposed copies.
type channels[T vec.Float] struct {
	*hostJob[T]
	staged bool
	summed *hostJob[T] // has the strides of the arrays that the sums read and write
	places []window    // of the taps
}

// newChannels also reports whether the method suits the job.
func newChannels[T vec.Float](h *hostJob[T]) (*channels[T], bool) {
	t, c := vec.TypeOf[T](), &channels[T]{hostJob: h, summed: h}
	suits := h.groups*t.Size() >= vec.WeightedBytes && h.taps() <= vec.MostWeighted
	c.staged = h.x.Strides[channelAxis] != t.Size() || h.out.Strides[channelAxis] != t.Size()
	for _, v := range []*ops.View{&h.x, &h.out} {
		pixels, _ := evenPixels(v)
		image := v.Shape[heightAxis] * v.Shape[widthAxis]
		suits = suits && v.Type == t && v.Shape[channelAxis] == h.groups && (!c.staged || (image <= min(pixels, tinyImage) && image > 0))
	}
	if !suits {
		return nil, false
	}
	if c.staged {
		c.summed = &hostJob[T]{job: h.job}
		for _, v := range []*ops.View{&c.summed.x, &c.summed.out} {
			v.Strides = tensor.Dense(t, tensor.Shape{1, stagedChannels, v.Shape[heightAxis], v.Shape[widthAxis]}, channelsLast).Strides
		}
	}
	for tap := range h.taps() {
		c.places = append(c.places, c.summed.tapAt(tap))
	}
	return c, true
}

func (c *channels[T]) run(workers *sync.Pool) error {
	pixels, length, parts := c.out.Count()/c.groups, int64(panelPixels), ops.CeilDiv(c.groups*c.taps(), channelWeights)
	if c.staged {
		length, parts = pixels/c.out.Shape[batchAxis], ops.CeilDiv(c.groups, stagedChannels)
	}
	const productsPerLoad = 4
	grain := grainProducts / (productsPerLoad * min(pixels, length) * c.groups / parts * c.taps())
	return cpu.Each(c.memory.Scope, workers, ops.CeilDiv(pixels, length)*parts, grain, func(w *hostWorker[T], number int64) {
		first, lo, hi := number/parts*length, c.groups*(number%parts)/parts, c.groups*(number%parts+1)/parts
		at := c.resultPixel(first)
		x, out := c.imageOf(&c.x, at.image, lo, hi), c.imageOf(&c.out, at.image, lo, hi)
		if !c.staged {
			c.sum(w, out.Data, x.Data, at, min(length, pixels-first), lo, hi)
			return
		}
		stage := func(buffer *cpu.Buffer[T], m cpu.Matrix) cpu.Matrix {
			return matrixOf(buffer.Take(m.Rows*stagedChannels), m.Type, m.Rows, stagedChannels).Part(0, 0, m.Rows, m.Cols)
		}
		copied, sums := stage(&w.converted, x), stage(&w.totals, out)
		copied.Set(x)
		c.sum(w, sums.Data, copied.Data, at, length, lo, hi)
		out.Set(sums)
	})
}

// imageOf returns the channels [lo, hi) of an image, as a matrix of pixels by channels if the pixels are evenly spaced.
func (c *channels[T]) imageOf(v *ops.View, image, lo, hi int64) cpu.Matrix {
	m := c.pixelsOf(v, lo, hi-lo, pixel{image: image}, 1, v.Shape[heightAxis]*v.Shape[widthAxis])
	_, m.Col = evenPixels(v)
	return m.Transposed()
}

// sum computes the channels [lo, hi) of so many pixels. out and x address those in the first one's image.
func (c *channels[T]) sum(w *hostWorker[T], out, x unsafe.Pointer, at pixel, count, lo, hi int64) {
	runs := w.runs[:len(c.places)]
	defer clear(runs) // the caller may free x, and the collector must not find it here
	var listed window // whose pixels the runs are. They serve another, shifted, if neither has padding.
	h, taps, padding, inside := c.summed, c.places, &w.stored.Zeros(hi - lo)[0], false
	height, width, steps, first := h.x.Shape[heightAxis], h.x.Shape[widthAxis], h.out.Strides, at.image
	for range count {
		image := at.image - first
		own, wasInside := h.windowOf(pixel{image, at.row, at.col}), inside
		if inside = own.reaches(taps[0], height, width) && own.reaches(taps[len(taps)-1], height, width); !inside || !wasInside {
			listed = own
			for i, tap := range taps {
				if runs[i] = padding; own.reaches(tap, height, width) {
					runs[i] = (*T)(unsafe.Add(x, own.offset+tap.offset))
				}
			}
		}
		sums := vec.View[T](unsafe.Add(out, image*steps[batchAxis]+at.row*steps[heightAxis]+at.col*steps[widthAxis]), int(hi-lo))
		vec.WeightedSum(sums, c.biases[lo:], runs, own.offset-listed.offset, c.filters[lo:], int(c.groups))
		h.advance(&at)
	}
}
