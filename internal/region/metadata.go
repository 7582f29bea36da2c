package region

import (
	"iter"

	"github.com/ferryxfer/ferry/metadata"
)

// CoveredBy yields the regions that md speaks for: all of them, or those that
// overlap its scope. A region may come more than once.
func (t *Table) CoveredBy(md *metadata.Metadata) iter.Seq[*Region] {
	if !md.Partial {
		return t.All()
	}
	return func(yield func(*Region) bool) {
		for _, scope := range md.Scope {
			for r := range t.Overlapping(scope.Kind, scope.Desc()) {
				if !yield(r) {
					return
				}
			}
		}
	}
}
