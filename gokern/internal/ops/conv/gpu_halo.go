package conv

import (
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// This file plans kernels/conv/halo.cuh.

const (
	haloUnit        = 8 // channels
	haloWarps       = 8
	mostHaloOutputs = 32
)

// haloTiling is the shape of the kernel for a call.
type haloTiling struct {
	groups, tilesM        int64
	images, rows, columns int64 // of a block's box
}

func (j job) haloUnits() int64  { return ops.CeilDiv(j.weight.Shape[channelAxis], haloUnit) }
func (j job) haloTilesN() int64 { return ops.CeilDiv(j.outputs(), 8) }

func (t haloTiling) pixels() int64 { return haloWarps / t.groups * t.tilesM * 16 }

// patch returns the rows and columns of a box's input in one image, and its pixels in all.
func (j job) patch(t haloTiling) (rows, columns, pixels int64) {
	reach := func(i int, results int64) int64 {
		return min((results-1)*j.stride[i]+(sides(j.weight)[i]-1)*j.dilation[i]+1, 1<<20)
	}
	rows, columns = reach(0, t.rows), reach(1, t.columns)
	return rows, columns, t.images * rows * columns
}

func (j job) haloBytes(t haloTiling) int64 {
	_, _, pixels := j.patch(t)
	filters := t.groups * j.haloTilesN() * 8 * (j.taps()*j.haloUnits() | 1)
	return (filters+min(pixels, 1<<20)*(t.groups*j.haloUnits()|1))*ops.Alignment + t.pixels()*12
}

func (j job) boxes(t haloTiling) (down, across, all int64) {
	down, across = ops.CeilDiv(j.out.Shape[heightAxis], t.rows), ops.CeilDiv(j.out.Shape[widthAxis], t.columns)
	return down, across, ops.CeilDiv(j.out.Shape[batchAxis], t.images) * down * across
}

// withBox returns the tiling with the box that wastes least on halos and edges.
func (j job) withBox(t haloTiling) (best haloTiling) {
	to, least := sides(j.out), math.Inf(1)
	for most := t.pixels(); most >= min(8, to[1]); most -= max(most/8, 1) {
		t.columns = evenly(to[1], most)
		t.rows, t.images = evenly(to[0], t.pixels()/t.columns), 1
		if t.rows == to[0] && t.columns == to[1] {
			t.images = evenly(j.out.Shape[batchAxis], t.pixels()/(t.rows*t.columns))
		}
		_, _, patch := j.patch(t)
		_, _, boxes := j.boxes(t)
		if cost := float64(boxes) * float64(t.pixels()+patch); cost < least {
			best, least = t, cost
		}
	}
	return best
}

// chooseHaloTiling also reports whether the kernel suits the call: the groups are narrow, a box fits shared memory, and
// most of its patch is used.
func (j job) chooseHaloTiling(gpu *driver.Properties) (t haloTiling, suits bool) {
	if j.haloTilesN()*8 > mostHaloOutputs || j.taps()*j.haloUnits() > 1024 {
		return t, false
	}
	if t, suits = j.haloTilingWithin(gpu, min(gpu.SharedPerBlock, 110<<10)); suits {
		return t, true
	}
	return j.haloTilingWithin(gpu, gpu.SharedPerBlock) // for a long filter, though an SM then has one block
}

func (j job) haloTilingWithin(gpu *driver.Properties, bytes int64) (t haloTiling, suits bool) {
	// A block's groups should fill a cache line.
	t.groups = min(ops.PowerOfTwo(j.groups), ops.PowerOfTwo(ops.CeilDiv(8, j.haloUnits())))
	for t.tilesM = 8 >> ops.Bit(j.haloTilesN() > 2); ; t.tilesM /= 2 {
		t = j.withBox(t)
		_, _, boxes := j.boxes(t)
		roomy := j.haloBytes(t) <= bytes && (t.tilesM <= 4 || j.haloBytes(t) <= 72<<10)
		if t.tilesM == 1 || (roomy && boxes*ops.CeilDiv(j.groups, t.groups) >= 2*gpu.SMs) {
			_, _, patch := j.patch(t)
			return t, roomy && patch <= 2*t.pixels()*j.taps()
		}
	}
}

// planHalo plans it for x and the weights with dense channels last, in whole units.
func (j job) planHalo(b *ops.Builder, t haloTiling) error {
	t.groups, t.tilesM = b.Knob("groups_per_block", t.groups, 1, haloWarps), b.Knob("tiles_m", t.tilesM, 1, 8)
	if haloWarps%t.groups != 0 {
		return b.Refuse("needs groups_per_block to divide %d", haloWarps)
	}
	if t = j.withBox(t); j.haloBytes(t) > b.GPU.SharedPerBlock {
		return b.Refuse("has no room in shared memory for these tiles")
	}
	down, across, boxes := j.boxes(t)
	rows, columns, patch := j.patch(t)
	outputs, groupBlocks := j.outputs(), ops.CeilDiv(j.groups, t.groups)
	g := ops.Grid(boxes*groupBlocks, 1, haloWarps*ops.WarpSize)
	g.Shared = j.haloBytes(t)
	b.Launch(j.kernel("halo", "ConvHalo", ops.Config{
		"Groups": t.groups, "Units": j.haloUnits(), "Taps": j.taps(), "TilesM": t.tilesM, "TilesN": j.haloTilesN(),
		"PairedStore": outputs%2 == 0 && channelVectors(j.out, 2),
	}), g, j.params().Int("images", j.out.Shape[batchAxis]).Int("groups", j.groups).Int("outputs", outputs).
		Int("box_images", t.images).Int("patch_pixels", patch).
		Divisor("group_blocks", groupBlocks).Divisor("boxes_w", across).Divisor("boxes_h", down).Divisor("box_columns", t.columns).
		Divisor("box_rows", t.rows).Divisor("patch_columns", columns).Divisor("patch_rows", rows).Divisor("filter_width", j.weight.Shape[widthAxis]))
	return nil
}
