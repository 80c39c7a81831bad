package decoder

import (
	"slices"

	"gokern/gokern/internal/ops"
)

// request is the Request of python/gokern/_decoder/_request.py, which has checked it.
type request struct {
	Prompt, Stop, Seen []int32
	MaxNewTokens       int64 `json:"max_new_tokens"`
	MinNewTokens       int64 `json:"min_new_tokens"`
	Temperature        float64
	TopK               int32   `json:"top_k"`
	TopP               float64 `json:"top_p"`
	MinP               float64 `json:"min_p"`
	RepetitionPenalty  float32 `json:"repetition_penalty"`
}

// sequence is a request under way. The host schedules ahead of the GPU, so it counts tokens whose values it has yet to learn.
type sequence struct {
	request
	number int
	key    uint64 // of its random numbers

	tokens    []int32 // those that the host knows, the prompt's first
	length    int64   // with those that queued steps will draw
	cached    int64   // how many are in the cache once the queued steps have run
	prefilled int64   // the most of the prompt that ever was
	slot      int32   // while it is running
	pages     []int32
	ended     bool
}

func (s *sequence) finalLength() int64 { return int64(len(s.Prompt)) + s.MaxNewTokens }
func (s *sequence) finalPages() int64  { return ops.CeilDiv(s.finalLength()-1, pageSize) }

// lacks returns how many more pages it needs for all its tokens so far.
func (s *sequence) lacks() int { return int(ops.CeilDiv(s.length, pageSize)) - len(s.pages) }

// part is some tokens of a sequence, from first up to end. If they are its last, their logits are wanted.
type part struct {
	*sequence
	first, end int64
	last       bool
}

// step is one pass through the model.
type step struct {
	parts     []part
	rows      int64
	admitted  []*sequence
	newPages  bool
	prefilled int64
}

// scheduler decides what each step holds. Steps run in order on one stream, so a page or a slot may be given to another
// sequence while steps that use it are still queued.
type scheduler struct {
	waiting, running []*sequence // each from the oldest on
	freePages        []int32
	freeSlots        []int32
	budget           int64 // of rows, and no less than the slots
	draws, keepPages bool
	newPages         bool // since the last step
}

func descending(n int64) []int32 {
	numbers := make([]int32, n)
	for i := range numbers {
		numbers[i] = int32(len(numbers) - 1 - i)
	}
	return numbers
}

// next returns the next step, or nil if there is none for now. Only if no step is in flight, and so all tokens are known, can a
// sequence be evicted to be recomputed.
func (c *scheduler) next(inFlight bool) *step {
	growing := 0 // sequences that will need another page
	for i := 0; i < len(c.running); {
		switch s := c.running[i]; {
		case s.lacks() <= len(c.freePages):
			c.grow(s)
			growing += int(ops.Bit(int64(len(s.pages)) < s.finalPages()))
			i++
		case inFlight:
			return nil
		default:
			youngest := c.running[len(c.running)-1]
			c.release(youngest)
			youngest.cached, c.waiting = 0, slices.Insert(c.waiting, 0, youngest)
		}
	}
	next := new(step)
	for _, s := range c.running {
		next.add(s, c.budget)
	}
	for len(c.waiting) > 0 && len(c.freeSlots) > 0 && next.rows < c.budget {
		if s := c.waiting[0]; !s.ended {
			if s.lacks()+growing > len(c.freePages) { // it would soon be evicted
				break
			}
			c.grow(s)
			growing += int(ops.Bit(int64(len(s.pages)) < s.finalPages()))
			s.slot, c.freeSlots = c.freeSlots[len(c.freeSlots)-1], c.freeSlots[:len(c.freeSlots)-1]
			c.running, next.admitted = append(c.running, s), append(next.admitted, s)
			next.add(s, c.budget)
		}
		c.waiting = c.waiting[1:]
	}
	if next.rows == 0 {
		return nil
	}
	next.newPages, c.newPages = c.newPages, false
	return next
}

func (t *step) add(s *sequence, budget int64) {
	if end := min(s.length, s.cached+budget-t.rows); end > s.cached {
		t.parts, t.rows = append(t.parts, part{s, s.cached, end, end == s.length}), t.rows+end-s.cached
	}
}

func (c *scheduler) grow(s *sequence) {
	if rest := len(c.freePages) - s.lacks(); rest < len(c.freePages) {
		s.pages, c.freePages, c.newPages = append(s.pages, c.freePages[rest:]...), c.freePages[:rest], true
	}
}

// queued notes that a step is on its way.
func (c *scheduler) queued(t *step) {
	for _, p := range t.parts {
		prefilled := max(min(p.end, int64(len(p.Prompt))), p.prefilled)
		p.cached, p.prefilled, t.prefilled = p.end, prefilled, t.prefilled+prefilled-p.prefilled
		if p.last && c.draws {
			if p.length++; p.length == p.finalLength() {
				c.release(p.sequence)
			}
		}
	}
}

// release takes a sequence out of the batch, if it is in it.
func (c *scheduler) release(s *sequence) {
	i := slices.Index(c.running, s)
	if i < 0 {
		return
	}
	c.running, c.freeSlots = slices.Delete(c.running, i, i+1), append(c.freeSlots, s.slot)
	if !c.keepPages {
		c.freePages, s.pages = append(c.freePages, s.pages...), nil
	}
}

func (c *scheduler) end(s *sequence) {
	s.ended = true
	c.release(s)
}
