package attention

import (
	"sort"
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The CPU follows FlashAttention. It lists the rows of all query heads that share a KV head, query by query, and cuts them into blocks. One
// goroutine takes a block through its keys, a step at a time. Where blocks are few, the keys are split too.
// The cuts depend on the shapes alone, so the bits do not depend on the cores.
const (
	blockRows  = 32 * vec.TileRows // enough to repay packing a step of k and v
	stepKeys   = 256               // whose scores stay in the second-level cache
	leafKeys   = 8 * stepKeys      // are summed one step after another, and more as a tree
	widestHead = 4096              // a wider one is taken in slices, which bounds a goroutine's memory

	enoughTasks   = 64
	shortestSplit = 8 * stepKeys

	grainProducts = 1 << 20 // fewer take about as long as waking a thread
)

// Idle workers, by the type that they compute in.
var workers32, workers64 sync.Pool

func (j job) onCPU(m ops.Memory) (err error) {
	p := pass{job: j, memory: m, factor: m.Float(j.scale)}
	if j.ragged != nil {
		if err = p.readSequences(); err != nil {
			return err
		}
	}
	for first := int64(0); first < j.valueDim() && err == nil; first += widestHead {
		if j.valueDim() > widestHead {
			p.v, p.out = sliceOfHead(j.v, first), sliceOfHead(j.out, first)
		}
		if j.out.Type == tensor.Float64 {
			err = runPass[float64](&p, &workers64)
		} else {
			err = runPass[float32](&p, &workers32)
		}
	}
	return err
}

func sliceOfHead(v ops.View, first int64) ops.View {
	v = v.Moved(first * v.Strides[dimAxis]).With(v.Clone())
	v.Shape[dimAxis] = min(widestHead, v.Shape[dimAxis]-first)
	return v
}

// pass is a job on its way through the CPU.
type pass struct {
	job
	memory ops.Memory
	factor float64    // the scale
	listed []sequence // of a ragged batch

	// oneMethod gives a score the same bits in blocks of any shape.
	oneMethod bool
}

// sequence is one of a batch.
type sequence struct {
	number                int64 // its batch index, or its row of the page table
	firstQuery, firstKey  int64 // in packed arrays
	queryCount, validKeys int64
	endBlock              int64 // how many blocks it and those before it have
}

func (p *pass) blocksPerHead(queries int64) int64 { return ops.CeilDiv(queries*p.group(), blockRows) }

// extent returns the number of blocks, and the most queries and keys that a sequence has.
func (p *pass) extent() (blocks, queries, keys int64) {
	if p.ragged == nil {
		return p.batch() * p.kvHeads() * p.blocksPerHead(p.queries()), p.queries(), p.keys()
	}
	for lo, hi := range cpu.Steps(p.memory.Scope, len(p.listed)) {
		for _, s := range p.listed[lo:hi] {
			blocks, queries, keys = s.endBlock, max(queries, s.queryCount), max(keys, s.validKeys)
		}
	}
	return blocks, queries, keys
}

func runPass[T vec.Float](p *pass, workers *sync.Pool) error {
	blocks, queries, keys := p.extent()
	if blocks == 0 {
		return nil
	}
	splits := max(min(enoughTasks/blocks, keys/shortestSplit), 1)
	const start, load = 32, 16 // a row costs so many more keys, and a key so many more rows
	cost := (min(queries*p.group(), blockRows) + load) * (keys/splits + start) * (p.dim() + p.valueDim())
	grain := grainProducts / cost
	if stacks := p.stacks(); stacks.heads > 1 {
		return cpu.Each(p.memory.Scope, workers, stacks.count(), grain/stacks.heads, func(w *worker[T], number int64) {
			b := stacks.block(number)
			w.finish(&b, w.attend(&b, 0, 1))
		})
	}
	if splits == 1 {
		return cpu.Each(p.memory.Scope, workers, blocks, grain, func(w *worker[T], number int64) {
			b := p.block(number)
			w.finish(&b, w.attend(&b, 0, 1))
		})
	}
	partials := make([]partial[T], blocks*splits)
	err := cpu.Each(p.memory.Scope, workers, blocks*splits, grain, func(w *worker[T], number int64) {
		b := p.block(number / splits)
		partials[number] = w.attend(&b, number%splits, splits).clone()
	})
	if err != nil {
		return err
	}
	return cpu.Each(p.memory.Scope, workers, blocks, grain, func(w *worker[T], number int64) {
		b, own := p.block(number), partials[number*splits:][:splits]
		var slots [enoughTasks]partial[T]
		cpu.Fold(splits, func(slot int, split int64) { slots[slot] = own[split] }, func(slot int) { slots[slot].merge(slots[slot+1]) })
		w.finish(&b, slots[0])
	})
}

// block is some of the rows of one KV head, or all the rows of several.
type block struct {
	*pass
	sequence
	kvHead       int64
	first, count int64 // of its rows
	more         int64 // KV heads after the first
	axis         int   // along which those lie
}

// integer returns an element of an array of int32 or int64.
func (p *pass) integer(v *ops.View, index ...int64) int64 {
	at := p.memory.Address(*v)
	for axis, i := range index {
		at = unsafe.Add(at, i*v.Strides[axis])
	}
	if v.Type == tensor.Int32 {
		return int64(*(*int32)(at))
	}
	return *(*int64)(at)
}

// length returns how many of a sequence's keys are valid.
func (p *pass) length(number int64) int64 {
	if !present(p.lengths) {
		return p.keys()
	}
	return min(max(p.integer(&p.lengths, number), 0), p.keys())
}

func (p *pass) sequenceOf(block int64) sequence {
	if p.ragged != nil {
		return p.listed[sort.Search(len(p.listed), func(i int) bool { return p.listed[i].endBlock > block })]
	}
	blocks := p.kvHeads() * p.blocksPerHead(p.queries())
	number := block / blocks
	return sequence{number: number, queryCount: p.queries(), validKeys: p.length(number), endBlock: (number + 1) * blocks}
}

func (p *pass) block(number int64) block {
	b := block{pass: p, sequence: p.sequenceOf(number)}
	perHead, fromEnd := p.blocksPerHead(b.queryCount), b.endBlock-1-number
	b.kvHead, b.first = p.kvHeads()-1-fromEnd/perHead, fromEnd%perHead*blockRows // the last causal rows take longest, so they start first
	b.count = min(blockRows, b.queryCount*p.group()-b.first)
	return b
}

// seenBy returns the keys [lo, hi) that a sequence's query sees, the mask aside. Neither end falls from query to query.
func (p *pass) seenBy(s *sequence, query int64) (lo, hi int64) {
	if p.causal == everyKey {
		return 0, s.validKeys
	}
	end := p.position(query, s.queryCount, s.validKeys) + 1
	if p.window > 0 {
		lo = end - p.window
	}
	return min(max(lo, 0), s.validKeys), min(max(end, 0), s.validKeys)
}

// visible is [pass.seenBy] for a row.
func (b *block) visible(row int64) (lo, hi int64) {
	if b.causal == everyKey {
		return 0, b.validKeys
	}
	_, _, query := b.locate(row)
	return b.seenBy(&b.sequence, query-b.firstQuery)
}

// locate returns a row's place along the first three axes of q.
func (b *block) locate(row int64) (batch, head, query int64) {
	batch, head, group := b.batchIndex(), b.kvHead, b.group()
	if row += b.first; b.more > 0 {
		perHead := b.queryCount * group
		if b.axis == batchAxis {
			batch += row / perHead
		} else {
			head += row / perHead
		}
		row %= perHead
	}
	return batch, head*group + row%group, b.firstQuery + row/group
}

func (b *block) headOf(row int64) int64 {
	_, head, _ := b.locate(row)
	return head
}

func (b *block) batchIndex() int64 { return b.number * ops.Bit(b.ragged == nil) }

// row returns the part of q, the mask or a result that belongs to a row.
func (b *block) row(v *ops.View, row int64) cpu.Matrix {
	batch, head, query := b.locate(row)
	return b.matrix(v, batch, head, query, 1)
}

// rowsFrom is [block.row] with as many of the later rows as are evenly spaced.
func (b *block) rowsFrom(v *ops.View, row int64) cpu.Matrix {
	batch, head, query := b.locate(row)
	axis, run, group := lengthAxis, b.firstQuery+b.queryCount-query, b.group()
	if group > 1 || b.queryCount == 1 {
		axis, run = headAxis, group-head%group
	}
	if b.more > 0 && b.queryCount == 1 && (b.axis == headAxis || group == 1) {
		axis, run = b.axis, b.count
	} else if b.more > 0 && group == 1 && v.Strides[b.axis] == b.queryCount*v.Strides[axis] {
		run = b.count
	}
	m := b.matrix(v, batch, head, query, min(run, b.count-row))
	m.Row = v.Strides[axis]
	return m
}

func (p *pass) matrix(v *ops.View, batch, head, first, rows int64) cpu.Matrix {
	m := cpu.Matrix{Type: v.Type, Rows: rows, Cols: v.Shape[dimAxis]}
	if m.Cols > 0 {
		offset := batch*v.Strides[batchAxis] + head*v.Strides[headAxis] + first*v.Strides[lengthAxis]
		m.Span = cpu.Span{Data: unsafe.Add(p.memory.Address(*v), offset), Row: v.Strides[lengthAxis], Col: v.Strides[dimAxis]}
	}
	return m
}
