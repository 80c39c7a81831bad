package decoder

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/ops/indexing"
	"gokern/gokern/internal/ops/sorting"
	"gokern/gokern/internal/program"
)

// builder writes one class of step as a program.
type builder struct {
	*program.Program
	*model
	workspace
	shape

	pending norm // if there is one, x still lacks pending(delta)
}

func (e *Engine) build(s setup, class shape) *program.Program {
	b := &builder{
		Program: &program.Program{GPU: e.gpu, Stream: s.stream, Knobs: e.knobs},
		model:   e.model, workspace: s.layOut(e.model, s.workspace, class), shape: class,
	}
	b.Add("embedding", decoding.Embed, b.tokens, b.last, b.Embedding, b.EmbeddingScale, b.x)
	cache := array{Address: s.cache, Layout: s.cacheLayout(e.model)}
	for i := range b.Blocks {
		l, caches := &b.Blocks[i], cache.At(int64(i))
		b.project(b.reading(product{label: "qkv", out: b.qkv, norm: l.InputNorm, layers: l.QKV}))
		b.attend(l, caches.At(0), caches.At(1))
		b.addToX("output", b.attended.As(b.rows, b.Heads*b.HeadDim), l.Output, l.PostAttentionNorm)
		if l.Mixture != nil {
			b.mix(l)
			continue
		}
		hidden := b.hidden.As(b.rows, l.inner)
		b.project(b.reading(product{label: "gate_up", out: hidden, norm: l.MLPNorm, layers: l.GateUp, activation: l.Activation}))
		b.addToX("down", hidden, l.Down, l.PostMLPNorm)
	}
	b.head()
	b.finish(s)
	return b.Program
}

// reading completes a product of x.
func (b *builder) reading(p product) product {
	if p.x = b.x; b.pending.present() {
		p.delta, p.deltaNorm, b.pending = b.delta, b.pending, norm{}
	}
	return p
}

// addToX adds a layer's output to x. If that has a norm, the next product to read x does both.
func (b *builder) addToX(label string, input array, l linear, post norm) {
	p := product{label: label, x: input, out: b.x, layers: []linear{l}, residual: !post.present()}
	if b.pending = post; post.present() {
		p.out = b.delta
	}
	b.project(p)
}

// head multiplies only each sequence's last row, if there are picks.
func (b *builder) head() {
	p := b.reading(product{label: "head", out: b.logits, norm: b.FinalNorm, layers: []linear{b.Head}})
	pick := func(from, room array) array {
		to := room.Slice(0, 0, b.sequences)
		b.Add("pick", indexing.Embedding, b.picks, from, nil, to)
		return to
	}
	if b.picks.Present() {
		if p.x = pick(b.x, b.picked); p.delta.Present() {
			p.delta = pick(b.delta, b.x)
		}
	}
	b.project(p)
}

// finish takes the logits to the caller's scores, or to the next tokens.
func (b *builder) finish(s setup) {
	scores, draws := b.scores, s.mode == generate
	if !draws {
		scores = array{Address: s.scores, Layout: s.scoresLayout(b.model)}
	}
	if scores.Present() {
		b.Add("adjust", decoding.Adjust, scores, b.logits, b.slots, b.seen, b.penalties, b.lengths, b.minLengths, b.stops,
			unlessZero(b.Softcap), ops.Bit(!draws))
	} else {
		scores = b.logits
	}
	if draws {
		b.Add("sample", sorting.Sample, scores, b.uniform, b.temperatures, b.topK, b.topP, b.minP, b.drawn)
		b.Add("advance", decoding.Advance, b.drawn, b.slots, b.keys, s.outbox(), b.turns, b.tokens, b.last, b.lengths, b.uniform, b.seen)
	}
}
