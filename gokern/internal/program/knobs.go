package program

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"gokern/gokern/internal/ops"
)

// Knobs are settings for every call that has them. A name may begin with a call's label or operation and a dot.
type Knobs map[string]int64

// ParseKnobs reads "default(knob=1, label.other=2)", or the empty string.
func ParseKnobs(variant string) (Knobs, error) {
	choice, err := new(ops.Op).Choose(variant)
	return choice.Knobs, err
}

// choose adds to chosen those that the call's plan has, and reports whether that has changed it.
func (k Knobs) choose(chosen Knobs, c *Call) bool {
	if len(k) == 0 {
		return false
	}
	before := maps.Clone(chosen)
	k.each(c, func(given, name string) { chosen[name] = k[given] })
	return !maps.Equal(chosen, before)
}

// RemoveThoseOf deletes those that any of a program's plans has.
func (k Knobs) RemoveThoseOf(p *Program) {
	for _, c := range p.Calls {
		k.each(c, func(given, _ string) { delete(k, given) })
	}
}

// each visits those that the call's plan has, with and without their prefixes, and the most specific last.
func (k Knobs) each(c *Call, visit func(given, name string)) {
	for _, prefix := range []string{"", c.Op.Name + ".", c.Label + "."} {
		for given := range k {
			if name, ok := strings.CutPrefix(given, prefix); ok && hasKnob(c.Knobs, name) {
				visit(given, name)
			}
		}
	}
}

// hasKnob follows [ops.Builder.Knob], for which a name may leave out the inner parts.
func hasKnob(used map[string]int64, name string) bool {
	dot := strings.LastIndex(name, ".") + 1
	for full := range used {
		if strings.HasPrefix(full, name[:dot]) && strings.HasSuffix("."+full, "."+name[dot:]) {
			return true
		}
	}
	return false
}

func (k Knobs) variant() string {
	if len(k) == 0 {
		return ""
	}
	var settings []string
	for _, name := range slices.Sorted(maps.Keys(k)) {
		settings = append(settings, fmt.Sprint(name, "=", k[name]))
	}
	return ops.Default + "(" + strings.Join(settings, ",") + ")"
}
