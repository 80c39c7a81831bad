package matmul

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// This file multiplies small matrices, and any with a very short k, without packing them. A task takes a block from each of a run
// of matrices along the batch's last axis, so that its own cost is shared among them.

// smallElements are those of a task's operands and results, which stay in the first-level cache or near it.
const smallElements = 8192

// isSmall reports whether starting on a matrix and packing it would cost about as much as multiplying it.
func (j job) isSmall() bool {
	m, n, k := j.m(), j.n(), j.k()
	switch {
	case k == 0 || k > 4*vec.SmallDepth:
		return false
	case min(m, n) == 1: // most of the microkernel would idle
		return max(m, n)*k <= 512 || (k >= cpu.ShortDot && max(m, n)*k <= smallElements/2)
	}
	return k <= 16 || m*n*k <= 1<<16
}

// smallProduct is such a job on its way through the CPU, computed in T.
type smallProduct[T vec.Float] struct {
	job
	memory             ops.Memory
	last               int   // the batch's axis
	run, height, width int64 // of a task
	runs, down, across int64
}

func runSmall[T vec.Float](j job, m ops.Memory, workers *sync.Pool) error {
	if j.m() > 1 && ((j.n() > 1 && columnMajor(j.out)) || (j.n() == 1 && j.k() >= cpu.ShortDot)) {
		j = j.transposed()
	}
	// The last of the batch's axes that makes long runs goes last, or else the longest. There is always one.
	views, longest := []*ops.View{&j.out, &j.a, &j.b, &j.bias, &j.residual}, 0
	for _, v := range views {
		*v = v.WithAxis(0)
	}
	p := &smallProduct[T]{memory: m, last: j.out.Rank() - 3}
	for axis, size := range batch(j.out) {
		if min(size, 16) >= min(j.out.Shape[longest], 16) {
			longest = axis
		}
	}
	for _, v := range views {
		v.Shape[longest], v.Shape[p.last] = v.Shape[p.last], v.Shape[longest]
		v.Strides[longest], v.Strides[p.last] = v.Strides[p.last], v.Strides[longest]
	}
	p.job, p.width = j, min(j.n(), max(smallElements/2/ops.PowerOfTwo(j.k()+3), 256))
	p.height = min(j.m(), roundUp(max(smallElements/(p.width+j.k()), 1), 4))
	each := p.height*p.width + (p.height+p.width)*j.k()
	p.run = min(max(smallElements/each, 1), j.out.Shape[p.last])
	p.runs, p.down, p.across = ops.CeilDiv(j.out.Shape[p.last], p.run), ops.CeilDiv(j.m(), p.height), ops.CeilDiv(j.n(), p.width)
	tasks := j.out.Shape[:p.last].Count() * p.runs * p.down * p.across
	return cpu.Each(m.Scope, workers, tasks, grainProducts/(p.run*(p.height*p.width*j.k()+productsPerLoad*each)), p.multiply)
}

// stack is a run of matrices.
type stack struct {
	first       cpu.Matrix
	count, next int64
}

func (s stack) at(i int64) cpu.Matrix {
	s.first.Data = unsafe.Add(s.first.Data, i*s.next)
	return s.first
}

// joined returns the matrices one below the other, if they lie so.
func (s stack) joined() (cpu.Matrix, bool) {
	m := s.first
	if m.Rows == 1 {
		m.Row = s.next
	}
	m.Rows *= s.count
	return m, s.count == 1 || m.Cols == 0 || s.next == s.first.Rows*m.Row
}

func (s stack) batch() vec.Batch {
	return vec.Batch{Data: s.first.Data, Next: s.next, Row: s.first.Row, Col: s.first.Col}
}

// packed returns a copy of the matrices whose rows are runs of T, by one conversion if it can.
func (w *worker[T]) packed(buffer *cpu.Buffer[T], s stack) vec.Batch {
	if s.next == 0 {
		s.count = 1
	}
	size, rows, cols := vec.TypeOf[T]().Size(), s.first.Rows, s.first.Cols
	room := buffer.Take(s.count * rows * cols)
	to := vec.Batch{Data: unsafe.Pointer(&room[0]), Next: rows * cols * size, Row: cols * size, Col: size}
	if below, ok := s.joined(); ok {
		w.Load(room, below)
	} else if beside, ok := (stack{s.first.Transposed(), s.count, s.next}).joined(); ok {
		w.Load(room, beside.Transposed())
		to.Next, to.Row = cols*size, s.count*cols*size
	} else {
		for i := range s.count {
			w.Load(room[i*rows*cols:], s.at(i))
		}
	}
	to.Next *= ops.Bit(s.next != 0)
	return to
}

func (p *smallProduct[T]) multiply(w *worker[T], number int64) {
	row, col, number := number/p.across%p.down*p.height, number%p.across*p.width, number/p.across/p.down
	length, first := p.out.Shape[p.last], number%p.runs*p.run
	index, count := number/p.runs*length+first, min(p.run, length-first)
	part := func(v *ops.View, row, col, height, width int64) stack {
		if !present(*v) {
			return stack{count: count}
		}
		return stack{p.memory.Matrix(*v, index).Part(row, col, height, width), count, v.Strides[p.last]}
	}
	ofA, ofB, out := part(&p.a, row, 0, p.height, p.k()), part(&p.b, col, 0, p.width, p.k()), part(&p.out, row, col, p.height, p.width)
	finish := func(acc []T) {
		w.finishStack(out, part(&p.bias, row, col, p.height, p.width), part(&p.residual, row, col, p.height, p.width), p.activation, acc)
	}
	if p.m() == 1 && p.k() >= cpu.ShortDot && cpu.HasRuns[T](ofB.first) {
		vectors, _ := ofA.joined()
		finish(w.MultiplyEach(p.memory.Scope, cpu.ByDot, vectors, ofB.first, count, ofB.next))
		return
	}
	ofB.first = ofB.first.Transposed()
	a, b := ofA.batch(), ofB.batch()
	if ofA.first.Type != vec.TypeOf[T]() {
		a = w.packed(&w.smallA, ofA)
	}
	if !cpu.HasRuns[T](ofB.first) {
		b = w.packed(&w.smallB, ofB)
	}

	size, height, width := vec.TypeOf[T]().Size(), out.first.Rows, out.first.Cols
	if cpu.HasRuns[T](out.first) && width*size%vec.SmallStripBytes == 0 && p.k() <= vec.SmallDepth && !p.hasEpilogue() {
		vec.SmallProducts[T](out.batch(), a, b, count, height, width, p.k())
		return
	}
	var acc []T
	for start := int64(0); start < p.k(); start += vec.SmallDepth {
		sums := w.smallSums[min(start, 1)].Take(count*height*width + vec.SmallStripBytes)[:count*height*width]
		c, a, b := vec.Batch{Data: unsafe.Pointer(&sums[0]), Next: height * width * size, Row: width * size}, a, b
		a.Data, b.Data = unsafe.Add(a.Data, start*a.Col), unsafe.Add(b.Data, start*b.Row)
		if vec.SmallProducts[T](c, a, b, count, height, width, min(p.k()-start, vec.SmallDepth)); start == 0 {
			acc = sums
		} else {
			vec.Add(acc, acc, sums)
		}
	}
	finish(acc)
}

// finishStack is [worker.finish] for a run of blocks, at once if it can.
func (w *worker[T]) finishStack(out, bias, residual stack, activation string, acc []T) {
	var block outputBlock
	var whole [3]bool
	block.out, whole[0] = out.joined()
	block.bias, whole[1] = bias.joined()
	block.residual, whole[2] = residual.joined()
	if whole == [3]bool{true, true, true} {
		w.finish(&block, activation, acc)
		return
	}
	for i := range out.count {
		w.finish(&outputBlock{out: out.at(i), bias: bias.at(i), residual: residual.at(i)}, activation, acc[i*out.first.Rows*out.first.Cols:])
	}
}
