package conv

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

func rowMajor(v ops.View) bool { return tensor.Dense(v.Type, v.Shape, nil).SameElements(v.Layout) }

func (j job) planDepthwise(b *ops.Builder) error {
	if rowMajor(j.x) && rowMajor(j.out) && j.planPlanes(b) {
		return nil
	}
	return j.planSliding(b)
}

func (j job) taps() int64 { return j.weight.Shape[heightAxis] * j.weight.Shape[widthAxis] }

// filter returns the arguments that both depthwise kernels take.
func (j job) filter() ops.Config {
	return ops.Config{"R": j.weight.Shape[heightAxis], "S": j.weight.Shape[widthAxis], "StrideH": j.stride[0], "StrideW": j.stride[1]}
}

// box is what a block of kernels/conv/planes.cuh computes.
type box struct{ planes, rows, columns int64 }

// bytes returns the shared memory for a box's input and for its result.
func (j job) bytes(x box) (in, out int64) {
	from, to, filter := sides(j.x), sides(j.out), sides(j.weight)
	in = x.planes * min((x.rows-1)*j.stride[0]+filter[0], from[0]) * from[1]
	if x.planes > 1 {
		in = x.planes * from[0] * from[1]
	} else if x.columns < to[1] {
		in = (x.columns-1)*j.stride[1] + filter[1]
	}
	room := func(elements int64) int64 {
		return ops.RoundUp(elements*j.x.Type.Size(), ops.Alignment) + ops.Alignment
	}
	return room(in), room(x.planes * x.rows * x.columns)
}

// planPlanes reports whether enough whole rows fit shared memory, and if so adds the launch.
func (j job) planPlanes(b *ops.Builder) bool {
	const threads, maxBytes = 128, 48<<10 - 64
	to, planes := sides(j.out), j.x.Shape[batchAxis]*j.groups
	oneRow := to[0] == 1 && j.x.Shape[heightAxis] == 1
	tileH, tileW := 8-ops.Bit(to[0]%7 == 0), int64(4)
	if oneRow {
		tileH, tileW = 1, 28/j.x.Type.Size() // an odd number of words, which avoids bank conflicts
	} else if to[0] < 7 || j.taps() > 49 {
		tileH = 4
	}
	if !oneRow && j.x.Type.Size() == 4 && j.taps() <= 9 && j.stride[1] == 1 {
		tileW = 2 // with so little arithmetic, bank conflicts would limit it
	}
	if in, out := j.bytes(box{1, min(tileH, to[0]), to[1]}); !oneRow && in+out > maxBytes {
		return false
	}
	tileH, tileW = b.Knob("tile_h", tileH, 1, 16), b.Knob("tile_w", tileW, 1, 32)
	across, down := ops.CeilDiv(to[1], tileW), ops.CeilDiv(to[0], tileH)
	items := threads * b.Knob("tiles_per_thread", min(ops.CeilDiv(planes*across*down, 2*threads*b.GPU.SMs), 2+2*ops.Bit(oneRow)), 1, 16)

	var x box
	var in, out int64
	for ; items > 0 && (in == 0 || in+out > maxBytes); items /= 2 {
		x = box{evenly(planes, items/(across*down)), min(evenly(down, items/across)*tileH, to[0]), to[1]}
		if oneRow {
			x.columns = min(evenly(across, items)*tileW, to[1])
		}
		in, out = j.bytes(x)
	}
	if in+out > maxBytes || j.x.Count()/planes > maxSide {
		return false
	}
	if !rowMajor(j.weight) {
		dense := b.Scratch(tensor.Dense(j.weight.Type, j.weight.Shape, nil))
		elementwise.Copy(b, dense, j.weight)
		j.weight = dense
	}
	boxesW, boxesH := ops.CeilDiv(to[1], x.columns), ops.CeilDiv(to[0], x.rows)
	g := ops.Grid(ops.CeilDiv(planes, x.planes)*boxesH*boxesW, 1, threads)
	g.Shared = in + out
	b.Launch(j.kernel("planes", "ConvPlanes", j.filter().With(ops.Config{"TileH": tileH, "TileW": tileW, "Threads": threads})), g,
		j.params().Int("planes", planes).Int("box_planes", x.planes).Int("box_rows", x.rows).Int("box_columns", x.columns).Int("out_offset", in).
			Divisor("channels", j.groups).Divisor("boxes_w", boxesW).Divisor("boxes_h", boxesH).
			Divisor("tile_columns", ops.CeilDiv(x.columns, tileW)).Divisor("tile_rows", ops.CeilDiv(x.rows, tileH)))
	return true
}

func exchanged(v ops.View, a, b int) ops.View {
	v.Layout = v.Clone()
	v.Shape[a], v.Shape[b], v.Strides[a], v.Strides[b] = v.Shape[b], v.Shape[a], v.Strides[b], v.Strides[a]
	return v
}

// transposed returns the job with height and width exchanged.
func (j job) transposed() job {
	for _, v := range []*ops.View{&j.out, &j.x, &j.weight} {
		*v = exchanged(*v, heightAxis, widthAxis)
	}
	for _, pair := range []*[2]int64{&j.stride, &j.padding, &j.dilation} {
		pair[0], pair[1] = pair[1], pair[0]
	}
	return j
}

// inVectors reports whether so many neighbouring channels are one aligned access.
func (j job) inVectors(vector int64) bool {
	bytes := vector * j.x.Type.Size()
	for _, v := range []ops.View{j.x, j.out} {
		if v.Strides[channelAxis] != v.Type.Size() || v.Phase%bytes != 0 || !v.Without(channelAxis).StridesDivide(bytes) {
			return vector == 1
		}
	}
	return j.groups%vector == 0 && vector&(vector-1) == 0
}

// slidingTiling is the shape of kernels/conv/sliding.cuh for a call.
type slidingTiling struct{ vector, tileW, prefetchRows int64 }

func (j job) registers(s slidingTiling) int64 {
	filter := sides(j.weight)
	patchW := (s.tileW-1)*j.stride[1] + filter[1]
	acc, inputs := ops.CeilDiv(filter[0], j.stride[0])*s.tileW*s.vector, j.stride[0]*patchW
	return (j.taps()+1)*s.vector + acc + s.prefetchRows*inputs*ops.CeilDiv(s.vector*j.x.Type.Size(), 4) + inputs*s.vector*j.stride[0]/2 + 36
}

func (j job) chooseSlidingTiling() slidingTiling {
	s := slidingTiling{vector: 2, tileW: min(ops.PowerOfTwo(j.out.Shape[widthAxis]), 4), prefetchRows: 1}
	if s.tileW == 1 {
		s.vector = ops.Alignment / j.x.Type.Size()
	}
	for !j.inVectors(s.vector) || (s.vector > 1 && j.registers(s) > 240) {
		s.vector /= 2
	}
	for s.tileW > 1 && j.registers(s) > 240 {
		s.tileW /= 2
	}
	most := min(8>>ops.Bit(s.tileW > 1)/j.stride[0], j.out.Shape[heightAxis])
	if j.taps() > 25 {
		most = min(most, 2) // a row's arithmetic already outlasts a load
	}
	for s.prefetchRows < most && j.registers(slidingTiling{s.vector, s.tileW, s.prefetchRows + 1}) <= 240 {
		s.prefetchRows++
	}
	return s
}

func (j job) channelsInner() bool {
	return j.groups > 1 && (j.x.Shape[widthAxis] == 1 || magnitude(j.x.Strides[channelAxis]) < magnitude(j.x.Strides[widthAxis]))
}

// lanes returns how many neighbouring threads take neighbouring vectors of channels.
func (j job) lanes(vectors int64) int64 {
	if !j.channelsInner() {
		return 1
	}
	lanes := min(ops.PowerOfTwo(vectors), ops.WarpSize)
	for lanes > 8 && ops.RoundUp(vectors, lanes) > vectors*9/8 {
		lanes /= 2
	}
	return lanes
}

// staticStride returns the elements between columns of both x and the result, if a kernel should be compiled for that, or zero.
func (j job) staticStride(b *ops.Builder, tileW int64) int64 {
	step := j.x.Strides[widthAxis] / j.x.Type.Size()
	if !b.Switch("static_stride", tileW > 1) || j.x.Strides[widthAxis] != j.out.Strides[widthAxis] || magnitude(step) > 1<<16 {
		return 0
	}
	return step
}

func (j job) planSliding(b *ops.Builder) error {
	const threads = 128
	if j.channelsInner() && j.out.Shape[heightAxis] == 1 && j.weight.Shape[heightAxis] == 1 {
		j = j.transposed()
	}
	to, filter := sides(j.out), sides(j.weight)
	s := j.chooseSlidingTiling()
	s = slidingTiling{b.Knob("vector_width", s.vector, 1, ops.Alignment/j.x.Type.Size()), b.Knob("tile_w", s.tileW, 1, 16), b.Knob("prefetch_rows", s.prefetchRows, 1, 16)}
	if !j.inVectors(s.vector) {
		return b.Refuse("cannot reach these channels in vectors of %d", s.vector)
	}
	vectors := j.groups / s.vector
	lanes := j.lanes(vectors)
	if j.taps()*(lanes+1)*s.vector*4 > 48<<10 {
		return b.Refuse("has no room for this filter in vectors of %d", s.vector)
	}
	// Cutting the height into more tiles reads halo rows twice, but fills the GPU.
	tilesW := ops.CeilDiv(to[1], s.tileW)
	columns := j.x.Shape[batchAxis] * tilesW * vectors
	tilesH := min(ops.CeilDiv((32<<10)/j.taps()*b.GPU.SMs, columns), to[0]/max((filter[0]*filter[0]+5)/j.stride[0], 4*s.prefetchRows-2))
	tilesH = max(tilesH, min(threads*b.GPU.SMs/columns, to[0]/2), 1) // on SMs that would be idle, halos cost nothing
	rowsPerThread := b.Knob("rows_per_thread", ops.CeilDiv(to[0], tilesH), 1, maxSide)
	tilesH = ops.CeilDiv(to[0], rowsPerThread)
	items, blocks := j.x.Shape[batchAxis]*tilesH*tilesW, ops.CeilDiv(vectors, lanes)
	step := j.staticStride(b, s.tileW)
	// A fixed step saves the registers of the addresses.
	registers := j.registers(s) - 16*ops.Bit(step != 0 && j.taps() <= 9 && j.stride == [2]int64{1, 1} && j.x.Type.Size() == 2)
	blocksPerSM := b.Knob("blocks_per_sm", min(max(512/ops.RoundUp(registers, 8), 2), 8), 1, 8)
	config := j.filter().With(ops.Config{
		"VectorWidth": s.vector, "TileW": s.tileW, "PrefetchRows": s.prefetchRows, "Lanes": lanes, "StaticStride": step, "BlocksPerSM": blocksPerSM,
	})
	b.Launch(j.kernel("sliding", "ConvSliding", config), ops.Grid(ops.CeilDiv(items, threads/lanes)*blocks, 1, threads),
		j.params().Int("channels", j.groups).Int("items", items).Int("rows_per_thread", rowsPerThread).
			Divisor("channel_blocks", blocks).Divisor("tiles_w", tilesW).Divisor("tiles_h", tilesH))
	return nil
}
