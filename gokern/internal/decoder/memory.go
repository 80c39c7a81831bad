package decoder

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/program"
	"gokern/gokern/internal/tensor"
)

// pageSize is in tokens. python/gokern/_decoder/_engine.py has the same number.
const pageSize = 64

// mode is what a job does with its logits.
type mode string

const (
	generate mode = "generate" // draws tokens
	stepwise mode = "stepwise" // hands each sequence's last to the caller
	score    mode = "score"    // hands every position's to the caller
)

// shape is a class of steps, which share a program.
type shape struct {
	rows, sequences, width int64 // width is the page table's
	decodes                bool  // row i is the one token of sequence i
}

// padded returns the class of a number of rows. Up to 128 a product is bound by its weights, and padding costs little.
// None is padded beyond 128, after which inputs may be quantised.
func padded(rows int64) int64 {
	switch {
	case rows > 512:
		return ops.RoundUp(rows, max(ops.PowerOfTwo(rows)/16, 128))
	case rows > 128:
		return ops.RoundUp(rows, 64)
	}
	return ops.PowerOfTwo(rows)
}

// tableWidth returns the class of a longest sequence: 1024 keys, or 4096, and so on.
func tableWidth(length int64) int64 {
	keys := int64(1024)
	for keys < length {
		keys *= 4
	}
	return keys / pageSize
}

// setup is all that a job's programs depend on, beside the model. Jobs with equal setups share their graphs.
type setup struct {
	mode    mode
	variant string
	stream  driver.Stream

	largest          shape
	pages, scoreRows int64
	mostStops        int64 // of a request with a least length
	penalized        bool

	cache, workspace, scores, scratch, pinned driver.Address
}

func (s setup) cacheLayout(m *model) tensor.Layout {
	return tensor.Dense(m.element(), tensor.Shape{int64(len(m.Blocks)), 2, s.pages, pageSize, m.KVHeads, m.HeadDim}, nil)
}

func (s setup) scoresLayout(m *model) tensor.Layout {
	return tensor.Dense(tensor.Float32, tensor.Shape{s.scoreRows, m.vocabulary()}, nil)
}

// outbox is the start of the pinned memory, where the GPU posts the tokens of each step in flight.
func (s setup) outbox() array {
	return array{Address: s.pinned, Layout: tensor.Dense(tensor.Int32, tensor.Shape{depth, s.largest.sequences}, nil)}
}

// inputs is what the host says of a step. It lies alike in the workspace and in the pinned memory that it is copied from.
type inputs struct {
	last, seen array // by slot, and kept from step to step: its latest token, and a bit for each that is penalised

	start, end driver.Address // of the rest, which one copy sends

	tokens, ends, owners                      array // by row
	table, lengths, offsets, picks            array // by sequence
	slots                                     array // by row of logits; -1 for one that is not wanted
	keys, uniform, turns                      array
	temperatures, topK, topP, minP, penalties array
	minLengths, stops                         array
}

func (s setup) layOutInputs(m *model, at driver.Address, class shape) (in inputs) {
	arena, n := program.Arena{Next: at}, class.sequences
	ints := func(shape ...int64) array { return arena.New(tensor.Int32, shape...) }
	floats := func() array { return arena.New(tensor.Float64, n) }
	in.last, in.seen = ints(s.largest.sequences), ints(s.largest.sequences, ops.CeilDiv(m.vocabulary(), 32)*ops.Bit(s.penalized))
	in.start = arena.Next
	in.tokens, in.table, in.lengths = ints(class.rows), ints(n, class.width), ints(n)
	if in.ends = in.lengths; !class.decodes {
		in.ends, in.owners, in.offsets, in.picks = ints(class.rows), ints(class.rows), ints(n+1), ints(n*ops.Bit(s.mode != score))
	}
	in.slots, in.keys, in.uniform, in.turns = ints(s.logitRows(class)), arena.New(tensor.Int64, n), floats(), ints(n)
	in.temperatures, in.topK, in.topP, in.minP, in.penalties = floats(), ints(n), floats(), floats(), arena.New(tensor.Float32, n)
	in.minLengths, in.stops = ints(n), ints(n, s.mostStops)
	in.end = arena.Next
	return in
}

func (s setup) logitRows(class shape) int64 {
	if s.mode == score {
		return class.rows
	}
	return class.sequences
}

// workspace is a step's memory. It ends no later than that of a step of a larger shape.
type workspace struct {
	inputs
	x, delta, normed, picked       array
	qkv, q, attended, hidden, both array
	codes, codeScales              array // of a product's input in FP8
	routerLogits, chosen, shares   array
	logits, scores, drawn          array

	limit driver.Address
}

func (s setup) layOut(m *model, at driver.Address, class shape) (w workspace) {
	w.inputs = s.layOutInputs(m, at, class)
	arena, t, width := program.Arena{Next: w.end}, m.element(), m.Embedding.Shape[1]
	perRow := func(shape ...int64) array { return arena.New(t, append([]int64{class.rows}, shape...)...) }
	w.x, w.delta, w.normed, w.picked = perRow(width), perRow(width), perRow(width), arena.New(t, class.sequences, width)
	w.qkv, w.q, w.attended = perRow((m.Heads+2*m.KVHeads)*m.HeadDim), perRow(m.Heads, m.HeadDim), perRow(m.Heads, m.HeadDim)
	w.hidden, w.both = perRow(m.widestMLP), perRow(m.widestMerged)
	w.codes = arena.New(tensor.Float8E4M3, class.rows, m.widestCodes)
	w.codeScales = arena.New(tensor.Float32, class.rows, ops.CeilDiv(m.widestCodes, fp8Group))
	w.routerLogits = perRow(m.mostExperts)
	w.chosen, w.shares = arena.New(tensor.Int32, class.rows, m.mostChosen), arena.New(tensor.Float32, class.rows, m.mostChosen)
	w.logits = arena.New(t, s.logitRows(class), ops.RoundUp(m.vocabulary(), ops.Alignment/t.Size())).Slice(1, 0, m.vocabulary())
	if s.mode == generate && (s.penalized || s.mostStops > 0 || m.Softcap != 0) {
		w.scores = arena.New(tensor.Float32, class.sequences, m.vocabulary())
	}
	w.drawn = arena.New(tensor.Int64, class.sequences)
	w.limit = arena.Next
	return w
}
