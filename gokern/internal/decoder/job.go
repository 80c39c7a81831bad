package decoder

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/program"
)

// job is a batch of requests under way.
type job struct {
	setup
	scheduler
	sequences []*sequence

	stagingAt, stagingBytes int64 // in the pinned memory, of the inputs of each step in flight

	held      *step // scheduled, but waiting for more scratch
	latest    *step // to be queued
	flights   []*step
	ahead     int   // the most flights
	launched  int64 // step n takes turn n % depth of the queue
	prefilled int64
}

// News is what has happened since the last poll.
type News struct {
	Requests  []int   `json:"requests"` // that have got a token
	Tokens    []int32 `json:"tokens"`
	Ended     []int   `json:"ended"`
	Prefilled int64   `json:"prefilled"`
	Scratch   int64   `json:"scratch"` // the bytes that must be bound, and polled with, before anything else, if not zero
	Idle      bool    `json:"idle"`    // every step that the caller has made possible is queued
}

// Poll fills the queue, and then waits a while for its oldest step. A job that draws no tokens waits only for room in the queue.
func (e *Engine) Poll() (news News, err error) {
	j := e.job
	news = News{Requests: []int{}, Tokens: []int32{}, Ended: []int{}, Prefilled: j.prefilled}
	for len(j.flights) < j.ahead {
		if j.held == nil {
			j.held = j.next(len(j.flights) > 0)
		}
		if news.Idle = j.held == nil; news.Idle {
			break
		}
		if news.Scratch, err = e.launch(j.held); news.Scratch > 0 || err != nil {
			return news, err
		}
	}
	if len(j.flights) == 0 || (news.Idle && !j.draws) {
		return news, nil
	}
	turn := (j.launched - int64(len(j.flights))) % depth
	if done, err := e.queue.await(turn); !done || err != nil {
		return news, err
	}
	oldest := j.flights[0]
	j.flights, j.prefilled = slices.Delete(j.flights, 0, 1), j.prefilled+oldest.prefilled
	news.Prefilled = j.prefilled
	for i, p := range oldest.parts {
		if !p.last || p.ended || !j.draws {
			continue
		}
		token := program.Values[int32](j.outbox().At(turn))[i]
		if token < 0 {
			return news, fault.New(fault.Value, "the logits of prompt %d after %d tokens hold NaN, or nothing finite; "+
				"the weights may be damaged, or the activations too large for %v", p.number, p.end, e.model.element())
		}
		news.Requests, news.Tokens = append(news.Requests, p.number), append(news.Tokens, token)
		if p.tokens = append(p.tokens, token); int64(len(p.tokens)) == p.finalLength() || slices.Contains(p.Stop, token) {
			j.end(p.sequence)
			news.Ended = append(news.Ended, p.number)
		}
	}
	return news, nil
}

// launch queues a step, unless it needs more scratch. It then returns how much.
func (e *Engine) launch(t *step) (scratch int64, err error) {
	j, longest := e.job, int64(0)
	for _, p := range t.parts {
		longest = max(longest, p.end)
	}
	class := e.classOf(t.rows, int64(len(t.parts)), longest)
	p, err := e.programFor(class)
	if err != nil {
		return 0, err
	}
	if p.Scratch > e.scratch {
		e.scratch = p.Scratch
		return e.scratch, nil
	}
	turn, run := j.launched%depth, p.Run
	if class.decodes {
		run = p.Replay
	}
	if !j.draws || !t.follows(j.latest) { // a wider table comes only with a new page
		err = e.send(t, class, turn)
	}
	if err == nil {
		err = run(j.scratch, &e.Scope)
	}
	if err != nil {
		return 0, err
	}
	j.queued(t)
	j.held, j.latest, j.flights, j.launched = nil, t, append(j.flights, t), j.launched+1
	return 0, e.queue.mark(turn)
}

func (e *Engine) send(t *step, class shape, turn int64) error {
	j := e.job
	from := j.layOutInputs(e.model, j.pinned+driver.Address(j.stagingAt+turn*j.stagingBytes), class)
	to := j.layOutInputs(e.model, j.workspace, class)
	for i := 0; j.penalized && i < len(t.admitted); i++ {
		slot := int64(t.admitted[i].slot)
		from.writeSeen(t.admitted[i])
		if err := e.queue.send(to.seen.At(slot).Address, from.seen.At(slot).Address, to.seen.Strides[0]); err != nil {
			return err
		}
	}
	from.write(t, j.mode, int32(turn))
	return e.queue.send(to.start, from.start, int64(from.end-from.start))
}

// End ends a request early.
func (e *Engine) End(request int) { e.job.end(e.job.sequences[request]) }

// Supply gives each request of a stepwise job its next token, and returns those that have thereby ended.
func (e *Engine) Supply(tokens []int32) ([]int, error) {
	j, ended := e.job, []int{}
	if j.mode != stepwise || j.held != nil || slices.ContainsFunc(j.sequences, func(s *sequence) bool { return !s.ended && s.cached < s.length }) {
		return nil, fault.New(fault.Value, "tokens can be supplied only to a stepwise job, after its logits")
	}
	for i, s := range j.sequences {
		if s.ended {
			continue
		}
		if s.tokens, s.length = append(s.tokens, tokens[i]), s.length+1; s.length == s.finalLength() {
			j.end(s)
			ended = append(ended, i)
		}
	}
	return ended, nil
}

// Pages returns those that a request holds.
func (e *Engine) Pages(request int) []int32 {
	return append([]int32{}, e.job.sequences[request].pages...)
}
