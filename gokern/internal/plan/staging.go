package plan

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// ChunkBytes bounds the arguments and results of one chunk together. It is large enough to hide the cost
// of a copy's start, and small enough that a few megabytes of input already keep several lanes busy.
const ChunkBytes = 8 << 20

// Staging cuts a call on host arrays into chunks, each of which is a call on GPU arrays.
type Staging struct {
	Chunks int64
	Bytes  int64 // that a lane needs: ChunkBytes, unless one row that cannot be cut is larger
	First  *Plan // of the first chunk

	request Request // with the views on the host
	split   ops.Split
	order   []int        // of the result's axes in memory
	size    tensor.Shape // of a whole chunk
}

// Transfer pairs a piece of a host array with its place in a lane's buffer.
type Transfer struct {
	Host   ops.View
	Packed tensor.Layout
	At     int64 // the offset of Packed
}

// Chunk is one piece of a staged call. The buffer holds the inputs in [0, Inputs) and the results in
// [Inputs, Bytes). Scratch follows those.
type Chunk struct {
	Request       Request
	Offsets       []int64 // of each of the request's arrays in the buffer, by Buffer
	In, Out       []Transfer
	Inputs, Bytes int64
}

func (p *planner) stage(split ops.Split, args []ops.Arg, out []ops.View) error {
	r := p.Request
	r.Args, r.Out = args, out
	s := &Staging{Chunks: 1, request: r, split: split, order: tensor.Order(out[0].Layout), size: slices.Clone(out[0].Shape)}

	var perElement int64
	for _, v := range out {
		perElement += v.Type.Size()
	}
	for _, arg := range args {
		if arg.Kind == ops.Array {
			perElement += arg.Type.Size() * arg.Shape[arg.Rank()-split.Trailing:].Count()
		}
	}
	room := (ChunkBytes - scratchAlignment*int64(len(args)+len(out))) / perElement
	if split.Halo > 0 {
		room /= 1 + 2*split.Halo // a chunk may be one element thick
	}
	whole := -1
	if split.Whole && len(s.size) > 0 {
		whole, room = split.Axis, max(room*7/8/s.size[split.Axis], 1) // an eighth is left for the rows' scratch
	}
	for _, axis := range slices.Backward(s.order) {
		if axis == whole {
			continue
		}
		s.size[axis] = min(s.size[axis], room)
		room /= s.size[axis]
		s.Chunks *= ops.CeilDiv(out[0].Shape[axis], s.size[axis])
	}

	// Planning the first chunk refuses a variant that cannot serve the call before anything is written.
	chunk := s.Chunk(0)
	first, err := Make(chunk.Request)
	if err == nil {
		s.Bytes = max(ChunkBytes, chunk.Bytes+first.Scratch)
		s.First, p.Knobs, p.Steps = first, first.Knobs, append(p.Steps, Step{Staging: s})
	}
	return err
}

// box is a block of the result's indices.
type box struct{ start, size tensor.Shape }

// boxes returns the indices that a chunk delivers, and those that it computes, which add the halo.
func (s *Staging) boxes(index int64) (kept, computed box) {
	shape := s.request.Out[0].Shape
	kept = box{make(tensor.Shape, len(shape)), make(tensor.Shape, len(shape))}
	for _, axis := range slices.Backward(s.order) {
		pieces := ops.CeilDiv(shape[axis], s.size[axis])
		kept.start[axis] = index % pieces * s.size[axis]
		kept.size[axis] = min(s.size[axis], shape[axis]-kept.start[axis])
		index /= pieces
	}
	computed = box{slices.Clone(kept.start), slices.Clone(kept.size)}
	if axis := s.split.Axis; s.split.Halo > 0 && len(shape) > 0 {
		computed.start[axis] = max(kept.start[axis]-s.split.Halo, 0)
		computed.size[axis] = min(kept.start[axis]+kept.size[axis]+s.split.Halo, shape[axis]) - computed.start[axis]
	}
	return kept, computed
}

// cut returns the part of v that a box needs. v's axes, less the trailing ones, are the box's last.
func (b box) cut(v ops.View, trailing int) ops.View {
	v.Layout = v.Clone()
	axes := v.Rank() - trailing
	for i := range axes {
		if axis := len(b.size) - axes + i; v.Shape[i] != 1 {
			v = v.Moved(b.start[axis] * v.Strides[i])
			v.Shape[i] = b.size[axis]
		}
	}
	return v
}

// Chunk returns the chunk with the given number.
func (s *Staging) Chunk(index int64) Chunk {
	kept, computed := s.boxes(index)
	c := Chunk{Request: Request{Op: s.request.Op, Variant: s.request.Variant, GPU: s.request.GPU}}
	place := func(host ops.View) (ops.View, Transfer) {
		t := Transfer{host, tensor.Dense(host.Type, host.Shape, tensor.Order(host.Layout)), c.Bytes}
		c.Bytes += ops.CeilDiv(t.Packed.Bytes(), scratchAlignment) * scratchAlignment
		c.Offsets = append(c.Offsets, t.At)
		return ops.View{Layout: t.Packed, Buffer: len(c.Offsets) - 1}, t
	}
	for _, arg := range s.request.Args {
		if arg.Kind == ops.Array {
			var t Transfer
			arg.View, t = place(computed.cut(arg.View, s.split.Trailing))
			c.In = append(c.In, t)
		} else {
			c.Offsets = append(c.Offsets, 0)
		}
		c.Request.Args = append(c.Request.Args, arg)
	}
	c.Inputs = c.Bytes
	for _, out := range s.request.Out {
		view, t := place(computed.cut(out, 0))
		c.Request.Out = append(c.Request.Out, view)
		for axis, stride := range view.Strides {
			t.At += (kept.start[axis] - computed.start[axis]) * stride
		}
		t.Host, t.Packed.Shape = kept.cut(out, 0), kept.size
		c.Out = append(c.Out, t)
	}
	return c
}
