package attention

import (
	"math"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
)

// readSequences lists a ragged batch. If every index that it depends on is valid, it writes the rows that are in no sequence.
func (p *pass) readSequences() error {
	first, end, err := p.listSequences()
	if err == nil {
		p.clearTokens(0, first)
		p.clearTokens(end, p.queries())
	}
	return err
}

// listSequences returns the tokens that are in sequences.
func (p *pass) listSequences() (first, end int64, err error) {
	if present(p.qOffsets) {
		if first, end, err = p.between("cu_seqlens_q", &p.qOffsets, 0, 0, p.queries()); err != nil {
			return 0, 0, err
		}
	}
	var blocks int64
	p.listed = cpu.Make[sequence](p.memory.Scope, p.sequences)
	for i := range p.sequences {
		p.memory.Scope.Check()
		s := &p.listed[i]
		if *s, err = p.readSequence(i); err != nil {
			return 0, 0, err
		}
		blocks += p.kvHeads() * p.blocksPerHead(s.queryCount)
		s.endBlock, end = blocks, s.firstQuery+s.queryCount
	}
	return first, end, nil
}

// between returns two offsets into so many tokens.
func (p *pass) between(name string, offsets *ops.View, i, j, tokens int64) (first, end int64, err error) {
	first, end = p.integer(offsets, i), p.integer(offsets, j)
	if first < 0 || first > tokens {
		j, end = i, first
	} else if end >= first && end <= tokens {
		return first, end, nil
	}
	return 0, 0, fault.New(fault.Value, "%s[%d] is %d, but the offsets must be from 0 to %d and never fall", name, j, end, tokens)
}

func (p *pass) readSequence(i int64) (s sequence, err error) {
	s = sequence{number: i, firstQuery: i}
	end := i + 1
	if present(p.qOffsets) {
		if s.firstQuery, end, err = p.between("cu_seqlens_q", &p.qOffsets, i, i+1, p.queries()); err != nil {
			return s, err
		}
	}
	if s.queryCount = end - s.firstQuery; p.paged() {
		s.validKeys = p.length(i)
		return s, p.checkPages(&s)
	}
	s.firstKey, end, err = p.between("cu_seqlens_k", &p.kOffsets, i, i+1, p.keys())
	s.validKeys = end - s.firstKey
	return s, err
}

// checkPages looks only at the pages that some query sees.
func (p *pass) checkPages(s *sequence) error {
	lo, _ := p.seenBy(s, 0)
	_, hi := p.seenBy(s, s.queryCount-1)
	for key := lo; key < hi && s.queryCount > 0; key += p.pageSize() - key%p.pageSize() {
		if page := p.integer(&p.table, s.number, key/p.pageSize()); page < 0 || page >= p.pages() {
			return fault.New(fault.Value, "page_table[%d, %d] is %d, but the caches have %d pages", s.number, key/p.pageSize(), page, p.pages())
		}
	}
	return nil
}

// clearTokens gives them the results of queries that see no key.
func (p *pass) clearTokens(first, end int64) {
	p.clearRows(&p.out, first, end)
	for token := first; token < end && present(p.lse); token++ {
		p.memory.Scope.Check()
		for head := range p.heads() {
			*(*float32)(p.matrix(&p.lse, 0, head, token, 1).Data) = float32(math.Inf(-1))
		}
	}
}

// clearRows clears some tokens of a packed array.
func (p *pass) clearRows(v *ops.View, first, end int64) {
	var converter cpu.Converter[float32]
	for token := first; token < end; token++ {
		p.memory.Scope.Check()
		for head := range v.Shape[headAxis] {
			row := p.matrix(v, 0, head, token, 1)
			for column := int64(0); column < row.Cols; column += widestHead {
				converter.Store(row.Part(0, column, 1, widestHead), zeros[:])
			}
		}
	}
}

var zeros [widestHead]float32

// cacheScale returns the factor of a block's keys (0) or values (1).
func (b *block) cacheScale(which int) float64 {
	if !b.fp8() {
		return 1
	}
	return float64(b.memory.HeadScale(b.scales[which], b.kvHead))
}

// rowsOf returns so many of a block's keys or values. Those in FP8 or of several pages are gathered, and last until the next call.
func (w *worker[T]) rowsOf(b *block, v *ops.View, first, count int64) cpu.Matrix {
	if !b.paged() {
		return b.matrix(v, b.batchIndex(), b.kvHead, b.firstKey+first, count)
	}
	inPage := func(key int64) cpu.Matrix {
		slot := key % b.pageSize()
		return b.matrix(v, b.integer(&b.table, b.number, key/b.pageSize()), b.kvHead, slot, min(b.pageSize()-slot, first+count-key))
	}
	part := inPage(first)
	if (part.Rows == count && !b.fp8()) || part.Cols == 0 {
		part.Rows = count
		return part
	}
	run := w.gathered.Take(count * part.Cols)
	for key := first; key < first+count; key += part.Rows {
		part = inPage(key)
		w.Load(run[(key-first)*part.Cols:], part)
	}
	return matrixOf(run, count, part.Cols)
}
