package conv

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// A depthwise convolution with channels last needs no copies: a pixel of the result is a weighted sum of pixels of x.

// channelWeights are those of a block's channels, which stay in the first-level cache or near it.
const channelWeights = 1 << 13

func (h *hostJob[T]) suitsChannels() bool {
	t := vec.TypeOf[T]()
	inPlace := func(v *ops.View) bool {
		return v.Type == t && v.Shape[channelAxis] == h.groups && v.Strides[channelAxis] == t.Size()
	}
	return inPlace(&h.x) && inPlace(&h.out) && h.groups*t.Size() >= vec.WeightedBytes && h.taps() <= vec.MostWeighted
}

func (h *hostJob[T]) runChannels(workers *sync.Pool) error {
	pixels, height, width := h.out.Count()/h.groups, h.x.Shape[heightAxis], h.x.Shape[widthAxis]
	taps := make([]window, h.taps())
	for i := range taps {
		taps[i] = h.tapAt(int64(i))
	}
	x, parts := h.memory.Address(h.x), ops.CeilDiv(h.groups*h.taps(), channelWeights)
	out, steps := h.memory.Address(h.out), h.out.Strides
	const productsPerLoad = 4
	grain := grainProducts / (productsPerLoad * min(pixels, panelPixels) * h.groups / parts * h.taps())
	return cpu.Each(h.memory.Scope, workers, ops.CeilDiv(pixels, panelPixels)*parts, grain, func(w *hostWorker[T], number int64) {
		first, lo, hi := number/parts*panelPixels, h.groups*(number%parts)/parts, h.groups*(number%parts+1)/parts
		at, padding, start := h.resultPixel(first), &w.stored.Zeros(hi - lo)[0], lo*h.x.Strides[channelAxis]
		var runs [vec.MostWeighted]*T
		var listed window // whose pixels the runs are. They serve another, shifted, if neither has padding.
		inside := false
		for range min(panelPixels, pixels-first) {
			own, wasInside := h.windowOf(at), inside
			if inside = own.reaches(taps[0], height, width) && own.reaches(taps[len(taps)-1], height, width); !inside || !wasInside {
				listed = own
				for i, tap := range taps {
					if runs[i] = padding; own.reaches(tap, height, width) {
						runs[i] = (*T)(unsafe.Add(x, start+own.offset+tap.offset))
					}
				}
			}
			sums := vec.View[T](unsafe.Add(out, start+at.image*steps[batchAxis]+at.row*steps[heightAxis]+at.col*steps[widthAxis]), int(hi-lo))
			vec.WeightedSum(sums, h.biases[lo:], runs[:len(taps)], own.offset-listed.offset, h.filters[lo:], int(h.groups))
			h.advance(&at)
		}
	})
}
