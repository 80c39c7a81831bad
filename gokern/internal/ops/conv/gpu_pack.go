package conv

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// This file brings a product's operands into dense channels last, by kernels/conv/pack.cuh or by plain copies.

var channelsLast = []int{batchAxis, heightAxis, widthAxis, channelAxis}

// packing is an array, and the channels to which zeros pad each of its groups.
type packing struct {
	ops.View
	groups, channels int64
}

func (p packing) layout() tensor.Layout {
	shape := slices.Clone(p.Shape)
	shape[channelAxis] = p.groups * p.channels
	return tensor.Dense(p.Type, shape, channelsLast)
}

func (p packing) inPlace(aligned bool) bool {
	return p.layout().SameElements(p.Layout) && (p.Phase == 0 || !aligned)
}

// launches returns how many [packing.dense] takes.
func (p packing) launches(aligned bool) int64 {
	return ops.Bit(!p.inPlace(aligned)) + ops.Bit(p.layout().Count() > p.Count())
}

// dense returns the array, or a copy of it, in its layout.
func (p packing) dense(b *ops.Builder, aligned bool) ops.View {
	layout := p.layout()
	if p.inPlace(aligned) {
		return p.With(layout)
	}
	var to ops.View
	if layout.Count() > p.Count() {
		to = b.Zeroed(layout.Bytes()).With(layout)
	} else {
		to = b.Scratch(layout)
	}
	from, part := inGroups(p.View, p.groups), inGroups(to, p.groups)
	part.Shape = from.Shape
	elementwise.Copy(b, part, from)
	return to
}

// denseWeight returns the weights with channels last, and no padding.
func (j job) denseWeight(b *ops.Builder) ops.View {
	return packing{j.weight, 1, j.weight.Shape[channelAxis]}.dense(b, false)
}

// worthPacking reports whether copies of so many bytes should share a launch. Beside large ones launches count for little, but a
// plain copy is slow if it both transposes and pads.
func (j job) worthPacking(bytes int64, padded bool) bool {
	return bytes <= 32<<20 || (padded && !hasInnerChannels(j.x))
}

// denseOperands returns x and the weights with channels last, and so many channels in a group. If they are to be aligned, those
// are whole units of 16 bytes.
func (j job) denseOperands(b *ops.Builder, ofX, ofWeight int64, aligned bool) (x, weight ops.View) {
	arrays := [2]packing{{j.x, j.groups, ofX}, {j.weight, 1, ofWeight}}
	var launches, bytes int64
	for _, p := range arrays {
		launches, bytes = launches+p.launches(aligned), bytes+p.layout().Bytes()*ops.Bit(!p.inPlace(aligned))
	}
	if !aligned || launches < 2 || bytes > maxSide/4 || !b.Switch("pack", j.worthPacking(bytes, ofWeight > j.weight.Shape[channelAxis])) {
		return arrays[0].dense(b, aligned), arrays[1].dense(b, aligned)
	}
	var to [2]ops.View
	var blocks [2]int64
	params := new(ops.Params)
	for i, p := range arrays {
		if to[i] = p.With(p.layout()); !p.inPlace(true) {
			to[i] = b.Scratch(p.layout())
		}
		array, threads := p.params(to[i])
		params.Struct([]string{"first", "second"}[i], array)
		blocks[i] = ops.CeilDiv(threads, packThreads) * ops.Bit(!p.inPlace(true))
	}
	b.Launch(j.kernel("pack", "ConvPack", ops.Config{}), ops.Grid(blocks[0]+blocks[1], 1, packThreads), params.Int("first_blocks", blocks[0]))
	return to[0], to[1]
}

const packThreads, packTilePixels = 256, 64

// params returns the kernel's Array, and the threads that it needs.
func (p packing) params(to ops.View) (_ *ops.Params, threads int64) {
	groupUnits, pixels := p.channels*p.Type.Size()/ops.Alignment, p.Count()/p.Shape[channelAxis]
	units, lanes := p.groups*groupUnits, int64(2) // which make a sector
	if units <= 4 || hasInnerChannels(p.View) {
		lanes = units
	}
	runs := ops.CeilDiv(units, lanes)
	threads = ops.RoundUp(pixels, packTilePixels) * runs * lanes
	if runs == 1 {
		threads = pixels * lanes
	}
	return new(ops.Params).Address("to", to).Struct("from", images(p.View)).
		Int("channels", p.Shape[channelAxis]/p.groups).Int("pixels", pixels).Int("units", units).Divisor("lanes", lanes).Divisor("runs", runs).
		Divisor("group_units", groupUnits).Divisor("columns", p.Shape[widthAxis]).Divisor("rows", p.Shape[heightAxis]), threads
}
