// The server draws the sweeps, and paces this loop. When it has gone, the last figures stay.
const sweeps = document.getElementById("sweeps");
let heardAt = new Date();

function showLink(trouble) {
  const text = trouble ? `${trouble} Figures as of ${heardAt.toLocaleTimeString()}` : "Live";
  const link = document.getElementById("link");
  if (link.textContent !== text) link.textContent = text;
  document.getElementById("link-dot").className = `status-dot status-dot-${trouble ? "error" : "live"}`;
  sweeps.classList.toggle("stale", Boolean(trouble));
}

// Only what differs is touched, so that text which a person has selected stays selected.
function patchChildren(shown, drawn) {
  const old = [...shown.childNodes];
  const fresh = [...drawn.childNodes];
  fresh.forEach((node, place) => (old[place] ? patch(old[place], node) : shown.append(node)));
  old.slice(fresh.length).forEach((node) => node.remove());
}

function patch(shown, drawn) {
  if (shown.isEqualNode(drawn)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE || shown.nodeName !== drawn.nodeName) {
    shown.replaceWith(drawn);
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!drawn.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of drawn.attributes) shown.setAttribute(name, value);
  patchChildren(shown, drawn);
}

async function update() {
  // Built from its parts, since `fetch` refuses an address that has a login in it.
  const address = `${location.origin}${location.pathname}?next`;
  const reply = await fetch(address, { signal: AbortSignal.timeout(15000) });
  if (!reply.ok) {
    return reply.status === 503 ? "The broker does not answer." : `Flower answers ${reply.status}.`;
  }
  const drawn = sweeps.cloneNode();
  drawn.innerHTML = await reply.text();
  patchChildren(sweeps, drawn);
  heardAt = new Date();
  return "";
}

while (true) {
  const trouble = await update().catch(() => "Flower has stopped.");
  showLink(trouble);
  if (trouble) await new Promise((resolve) => setTimeout(resolve, 1000));
}
